// The gradient of a gate is the sum of the terms that pass it. At a span's first token that is
// S · dS. From one token to the next it changes by k · dk of that token's write, less q · dq and
// k · dk of its reads. A warp gives the changes of its 16 channels, with tokens as columns.
#pragma once

#include "cuda/portable/linear/sweep_stage.cuh"

namespace attnkit::gpu::portable {

/// Under one gate for each head. It lives in shared memory.
template <int kWarps, int kTokens>
class HeadGateSums {
 public:
  ATTNKIT_DEVICE void add(Square change, int warp, int row) {
    sum_down_columns(&of_warps_[warp][row], change);
  }

  /// After a barrier, for the stage `at` some place of the span. The `first` of a head starts anew.
  ATTNKIT_DEVICE void gather(int at, bool first) {
    if (threadIdx.x >= kTokens) return;
    float sum = first ? 0.0F : changes_[at + threadIdx.x];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += of_warps_[warp][threadIdx.x];
    changes_[at + threadIdx.x] = sum;
  }

  /// Each thread has a part of S · dS.
  ATTNKIT_DEVICE void add_overlap(PerRow overlap, bool first) {
    const float own = sum_over<kWarpSize>(overlap.of[0] + overlap.of[1]);
    float& sum = overlaps_[threadIdx.x / kWarpSize];
    if (lane_index() == 0) sum = first ? own : sum + own;
  }

  /// Ends a head, after the last `gather`.
  ATTNKIT_DEVICE void write(const linear::GradientPlan& plan, const linear::Piece& span,
                            const Slab& slab) {
    static_assert(kTokens <= kWarpSize);
    __syncwarp();
    if (threadIdx.x >= kWarpSize) return;
    write_gate_gradients(plan, span, slab, sum_over<kWarps>(overlaps_[lane_index() % kWarps]),
                         [&](int at) { return changes_[at]; });
  }

 private:
  float of_warps_[kWarps][kTokens], changes_[kSweptSpan], overlaps_[kWarps];
};

/// Under a gate for each channel. Returns the gradients of a chunk's tokens, and moves `gradient`
/// from that of its first token to that of the next chunk's.
ATTNKIT_DEVICE Square running_sums(Square change, PerRow& gradient) {
  Square sums;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int column : {0, 8}) {
      float through = change.at(half, column) + change.at(half, column + 1);
#pragma unroll
      for (int lanes : {1, 2}) {
        const float before = __shfl_up_sync(kAllLanes, through, lanes, kLanesPerRow);
        if (lane_index() % kLanesPerRow >= lanes) through += before;
      }
      const float before = __shfl_up_sync(kAllLanes, through, 1, kLanesPerRow);
      sums.at(half, column) = gradient.of[half] + (thread_column() > 0 ? before : 0.0F);
      sums.at(half, column + 1) = sums.at(half, column) + change.at(half, column);
      gradient.of[half] += __shfl_sync(kAllLanes, through, kLanesPerRow - 1, kLanesPerRow);
    }
  }
  return sums;
}

}  // namespace attnkit::gpu::portable
