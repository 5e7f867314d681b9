#pragma once

#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

/// The number of a warp's next work. The last claim of each of the `claimants` finds nothing, and
/// the very last one sets the counter back to 0.
ATTNKIT_DEVICE int claim_work(int* counter, int total, int claimants) {
  auto* next = reinterpret_cast<unsigned*>(counter);
  return uniform(lane_index() == 0 ? atomicInc(next, total + claimants - 1) : 0);
}

}  // namespace attnkit::gpu
