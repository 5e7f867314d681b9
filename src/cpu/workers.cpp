#include "cpu/workers.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <string>

#include "attnkit/error.h"
#include "cpu/thread_pool.h"

namespace attnkit {
namespace {

/// About 20 microseconds of work, which is what waking a thread costs.
constexpr double kMultiplyAddsPerWorker = 1e6;
/// Moving an element through memory takes as long as this many multiply-adds in registers.
constexpr double kMultiplyAddsPerElement = 16;

std::atomic<int> requested_threads{0};

}  // namespace

void set_num_threads(int count) {
  if (count < 0)
    throw ValueError("count: expected 0 or more threads, got " + std::to_string(count));
  requested_threads = count;
}

int num_threads(const Context& context) {
  const int requested = requested_threads;
  if (context.threads == nullptr) return requested > 0 ? requested : cpu::own_thread_pool().size();
  const int lent = std::max(context.threads->size(), 1);
  return requested > 0 ? std::min(requested, lent) : lent;
}

namespace cpu {

Workers::Workers(const Context& context, double multiply_adds)
    : pool_(context.threads != nullptr ? context.threads : &own_thread_pool()),
      count_(static_cast<int>(
          std::clamp<double>(multiply_adds / kMultiplyAddsPerWorker, 1, num_threads(context)))) {}

Workers Workers::for_elements(const Context& context, std::int64_t elements) {
  return {context, static_cast<double>(elements) * kMultiplyAddsPerElement};
}

int Workers::count_for(std::int64_t tasks) const {
  return static_cast<int>(std::min<std::int64_t>(count_, tasks));
}

void Workers::hand_out(std::int64_t tasks,
                       const std::function<void(int, std::int64_t)>& run) const {
  std::atomic<std::int64_t> next{0};
  const auto work = [&](int worker) {
    for (std::int64_t task = next++; task < tasks; task = next++) run(worker, task);
  };
  if (count_for(tasks) > 1) {
    pool_->run(count_for(tasks), std::cref(work));
  } else {
    work(0);
  }
}

#ifdef __x86_64__
FlushSubnormals::FlushSubnormals(bool wanted) : saved_mode_(_MM_GET_FLUSH_ZERO_MODE()) {
  if (wanted) _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
}
FlushSubnormals::~FlushSubnormals() { _MM_SET_FLUSH_ZERO_MODE(saved_mode_); }
#else
FlushSubnormals::FlushSubnormals(bool /*wanted*/) {}
FlushSubnormals::~FlushSubnormals() = default;
#endif

}  // namespace cpu
}  // namespace attnkit
