// From a warp's products to ranks. Its 16 rows are keys, and its columns are heads of tokens.
#pragma once

#include "cuda/ptx/fragment.cuh"
#include "cuda/top_keys/pass.h"

namespace attnkit::gpu {

/// Heads are padded to whole groups of an accumulator's columns, with zero queries and weights.
inline constexpr int kHeadsPerGroup = 8;

/// Keeps NaN, which fmaxf would drop.
ATTNKIT_DEVICE float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

/// One token's sum of weight * relu(product) over its heads, spread over the lanes of each row.
class HeadSum {
 public:
  /// Adds the group that starts at `column`. `weights` are those of the thread's two columns.
  template <int kColumns>
  ATTNKIT_DEVICE void add(Accumulator<kColumns>& products, int column, float2 weights) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float& sum = sums_.of[half];
      sum = fmaf(weights.x, relu(products.at(half, column)), sum);
      sum = fmaf(weights.y, relu(products.at(half, column + 1)), sum);
    }
  }

  /// Which of the warp's keys `rank` speaks of.
  ATTNKIT_DEVICE static int own_key() { return thread_row() + 8 * (lane_index() % 2); }

  /// The whole warp calls it. Every key's terms are added in the same order, so equal keys tie.
  ATTNKIT_DEVICE std::uint32_t rank() const {
    const bool odd = lane_index() % 2 != 0;
    const float own = odd ? sums_.of[1] : sums_.of[0], other = odd ? sums_.of[0] : sums_.of[1];
    const float pair = own + __shfl_xor_sync(kAllLanes, other, 1);
    return rank_of(pair + __shfl_xor_sync(kAllLanes, pair, 2));
  }

  /// Two lanes have each key's rank.
  ATTNKIT_DEVICE static bool lane_writes() { return lane_index() % kLanesPerRow < 2; }

 private:
  PerRow sums_{};
};

}  // namespace attnkit::gpu
