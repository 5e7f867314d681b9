#include "cpu/thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/cores.h"

namespace attnkit::cpu {
namespace {

class OwnPool final : public ThreadPool {
 public:
  [[nodiscard]] int size() const override { return size_; }

  /// The caller takes tasks too, so its job ends even while every helper serves other callers.
  void run(int count, const std::function<void(int)>& task) override {
    if (count == 0) return;
    Job job{task, count};
    std::unique_lock lock(mutex_);
    try {
      for (; helpers_ < count - 1; ++helpers_) std::thread([this] { serve(); }).detach();
      open_jobs_.push_back(&job);
    } catch (const std::exception&) {
      // Out of threads or memory. The caller may be midway through writing, so it goes on alone.
      lock.unlock();
      for (int index = 0; index < count; ++index) task(index);
      return;
    }
    for (int helper = 1; helper < count; ++helper) job_opened_.notify_one();
    while (job.started < count) run_next_task(job, lock);
    job_finished_.wait(lock, [&] { return job.finished == count; });
  }

 private:
  struct Job {
    const std::function<void(int)>& task;
    int count;
    int started = 0, finished = 0;
  };

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_opened_.wait(lock, [&] { return !open_jobs_.empty(); });
      run_next_task(*open_jobs_.front(), lock);
    }
  }

  void run_next_task(Job& job, std::unique_lock<std::mutex>& lock) {
    const int index = job.started++;
    if (job.started == job.count) std::erase(open_jobs_, &job);
    lock.unlock();
    job.task(index);
    lock.lock();
    if (++job.finished == job.count) job_finished_.notify_all();
  }

  const int size_ = default_thread_count();
  std::mutex mutex_;
  std::condition_variable job_opened_, job_finished_;
  std::vector<Job*> open_jobs_;  ///< those with a task that nobody has started
  int helpers_ = 0;
};

// A pool is never destroyed: its threads may outlive main. A forked child has none of those threads
// and may have inherited a locked mutex, so it abandons the pool.
std::atomic<OwnPool*> current_pool{nullptr};
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

}  // namespace

ThreadPool& own_thread_pool() {
  OwnPool* pool = current_pool;
  if (pool != nullptr) return *pool;
  auto fresh = std::make_unique<OwnPool>();
  return current_pool.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

}  // namespace attnkit::cpu
