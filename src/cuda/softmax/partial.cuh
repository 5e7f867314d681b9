// A partial softmax as a value: (max, sum, accumulator), which merges associatively.
#pragma once

#include "core/attention/lse_terms.h"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {

struct PartialRun {
  float max = -kInfinity;
  float sum = 0.0F;
  Run accumulator;

  /// A finished result is a partial one whose sum is 1.
  ATTNKIT_DEVICE static PartialRun of(const Run& out, float lse) { return {lse, 1.0F, out}; }

  /// Several at once, which spares the wait for each one's rescale.
  template <int kCount>
  ATTNKIT_DEVICE static PartialRun of(const Run (&outs)[kCount],
                                      const LseTerms<float> (&lses)[kCount]) {
    PartialRun all;
#pragma unroll
    for (const LseTerms<float>& lse : lses) {
      all.max = larger(all.max, lse.rest == -kInfinity ? -kInfinity : lse.max);
    }
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      const float weight = fast_exp2((lses[at].max - all.max + lses[at].rest) * kLog2E);
      const bool empty = lses[at].rest == -kInfinity;
      all.sum += empty ? 0.0F : weight;
#pragma unroll
      for (int i = 0; i < Run::kLength; ++i) {
        float& value = all.accumulator.values[i];
        value = empty ? value : fmaf(outs[at].values[i], weight, value);
      }
    }
    return all;
  }

  /// An empty `other` adds nothing, whatever its accumulator holds.
  ATTNKIT_DEVICE void absorb(const PartialRun& other) {
    if (other.max == -kInfinity) return;
    const float top = larger(max, other.max);
    const float own_weight = fast_exp2((max - top) * kLog2E);
    const float other_weight = fast_exp2((other.max - top) * kLog2E);
    max = top;
    sum = sum * own_weight + other.sum * other_weight;
#pragma unroll
    for (int i = 0; i < Run::kLength; ++i) {
      float& value = accumulator.values[i];
      value = value * own_weight + other.accumulator.values[i] * other_weight;
    }
  }

  /// Called by the whole warp.
  ATTNKIT_DEVICE PartialRun of_lane(int lane) const {
    PartialRun other{__shfl_sync(kAllLanes, max, lane), __shfl_sync(kAllLanes, sum, lane)};
#pragma unroll
    for (int i = 0; i < Run::kLength; ++i) {
      other.accumulator.values[i] = __shfl_sync(kAllLanes, accumulator.values[i], lane);
    }
    return other;
  }

  ATTNKIT_DEVICE float lse() const { return max + logf(sum); }

  ATTNKIT_DEVICE Run out() const { return accumulator * (sum == 0.0F ? 0.0F : 1.0F / sum); }

 private:
  /// Keeps a NaN.
  ATTNKIT_DEVICE static float larger(float a, float b) { return b <= a || a != a ? a : b; }
};

}  // namespace attnkit::gpu
