// The split-KV merge inside the launch. The block that is the last to finish its part of a unit
// merges them all. None waits for another, so they need not run at the same time.
#pragma once

#include "cuda/decode/merge.cuh"

namespace attnkit::gpu {

/// Those that a block shares with others. It lives in shared memory.
struct CutUnits {
  UnitParts parts[2];  ///< only the block's first and last units can be cut
  bool arrived_last[2];

  /// So many `threads`, who meet at `barrier()`, call it when they have written all their parts.
  template <class Element, class Barrier>
  ATTNKIT_DEVICE void merge(const DecodeParams& params, int count, int thread, int threads,
                            Barrier barrier) {
    barrier();
    if (thread < count) {
      int* counter = params.partials.arrivals + (parts[thread].first_slot - gridDim.x);
      arrived_last[thread] = arrives_last(counter, parts[thread].count);
    }
    barrier();
#pragma unroll 1
    for (int at = 0; at < count; ++at) {
      if (!arrived_last[at]) continue;
      merge_runs<Element, 8>(params, parts[at], {0, runs_of(params, parts[at].unit)}, thread,
                             threads, [] {});
    }
  }
};

}  // namespace attnkit::gpu
