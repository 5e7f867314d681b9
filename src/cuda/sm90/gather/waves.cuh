// Makes the blocks of a kernel start their works together. Lists are sorted, so they then sweep the
// keys side by side, and all but the first to want a key find it in L2. No result depends on this.
#pragma once

#include <cuda/atomic>

#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu::sm90 {

/// Only a block that runs is waited for, and it waits for nobody meanwhile.
class Waves {
 public:
  /// `running` is two counters at 0, which successive waves take in turn. Null does nothing.
  ATTNKIT_DEVICE explicit Waves(int* running) : running_(running) {}

  /// For a whole warp.
  template <class Work>
  ATTNKIT_DEVICE void run(Work work) {
    const bool counts = running_ != nullptr && lane_index() == 0;
    if (counts) atomicAdd(running_ + turn_, 1);
    work();
    if (counts) {
      const cuda::atomic_ref<int, cuda::thread_scope_device> running(running_[turn_]);
      running.fetch_sub(1, cuda::memory_order_relaxed);
      // Lists differ in length, so a few blocks may straggle.
      while (running.load(cuda::memory_order_relaxed) > gridDim.x / 8) __nanosleep(200);
    }
    __syncwarp();
    turn_ ^= 1;
  }

 private:
  int* running_;
  int turn_ = 0;
};

}  // namespace attnkit::gpu::sm90
