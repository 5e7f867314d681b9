// How the legs of a relay tell each other of their batons.
#pragma once

#include <cuda/atomic>

#include "cuda/ptx/instructions.cuh"
#include "cuda/schedule/relay.h"

namespace attnkit::gpu {

class RelayFlags {
 public:
  ATTNKIT_DEVICE explicit RelayFlags(const Relay& relay) : relay_(relay) {}

  /// For each warp that writes to the baton, after it has.
  ATTNKIT_DEVICE void pass_baton(const Leg& leg) const {
    __syncwarp();
    if (unhoisted_thread() % kWarpSize == 0) flag(leg.run).fetch_add(1, cuda::memory_order_release);
  }

  /// For the whole block. False if the first leg runs to the end.
  ATTNKIT_DEVICE bool await_baton(const Leg& leg, int writing_warps) const {
    int passed = 0;
    if (threadIdx.x == 0) {
      while (passed != kKept && passed < writing_warps)
        passed = flag(leg.run).load(cuda::memory_order_acquire);
      flag(leg.run).store(0, cuda::memory_order_relaxed);
    }
    return __syncthreads_or(passed > 0) != 0;
  }

  // Where a baton has all of a run's bits, a first leg may keep it if nobody
  // is waiting for a multiprocessor. One thread of a block calls these three.

  /// Once for each block, and in a second leg after `await_baton`. The last leaves the count at 0.
  ATTNKIT_DEVICE void check_in() const {
    atomicInc(reinterpret_cast<unsigned*>(relay_.flags + relay_.cut_runs),
              static_cast<unsigned>(relay_.blocks() - 1));
  }

  ATTNKIT_DEVICE bool all_have_started() const {
    constexpr long long kLongestLaunchInCycles = 1000;
    const long long start = clock64();
    while (flag(relay_.cut_runs).load(cuda::memory_order_relaxed) < relay_.runs) {
      if (clock64() - start > kLongestLaunchInCycles) return false;
    }
    return true;
  }

  ATTNKIT_DEVICE void keep_baton(const Leg& leg) const {
    flag(leg.run).store(kKept, cuda::memory_order_relaxed);
  }

 private:
  static constexpr int kKept = -1;
  using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;

  ATTNKIT_DEVICE Flag flag(int index) const { return Flag(relay_.flags[index]); }

  const Relay& relay_;
};

}  // namespace attnkit::gpu
