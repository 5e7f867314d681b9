// The resources a call borrows from its caller: a stream, scratch memory and threads.
#pragma once

#include <cstddef>
#include <functional>

namespace attnkit {

/// Lends attnkit the host program's threads, so that two pools do not fight over the cores.
class ThreadPool {
 public:
  virtual ~ThreadPool() = default;

  [[nodiscard]] virtual int size() const = 0;

  /// Calls `task(i)` once for each i in [0, count) and returns when all have finished.
  /// Tasks do not throw, and finish even if they are run one after another.
  virtual void run(int count, const std::function<void(int)>& task) = 0;
};

struct Context {
  /// The cudaStream_t on which GPU work is queued.
  void* stream = nullptr;

  /// Returns GPU memory aligned to 256 bytes, or throws. The caller may release it in stream order
  /// once the attnkit call returns. When empty, attnkit uses cudaMallocAsync.
  std::function<void*(std::size_t bytes)> allocate_scratch;

  /// When null, CPU work runs on attnkit's own fork-safe pool.
  ThreadPool* threads = nullptr;
};

/// Sets how many threads CPU calls use; 0 restores the default, which is the whole pool.
void set_num_threads(int count);

/// How many threads a CPU call under `context` would use.
int num_threads(const Context& context = {});

}  // namespace attnkit
