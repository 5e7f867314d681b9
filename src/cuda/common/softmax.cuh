// The running (max, sum) of a thread's two rows of scores.
#pragma once

#include <cfloat>

#include "cuda/common/fragment.cuh"

namespace attnkit::gpu {

class OnlineSoftmax {
 public:
  struct Result {
    PerRow normaliser;  ///< turns the accumulated output into the final one
    PerRow lse;
  };

  /// The logits are `scale` times the scores, and `scale` is positive.
  ATTNKIT_DEVICE explicit OnlineSoftmax(float scale) : scale_(scale) {}

  /// Turns `scores` into weights. Returns the factor by which all earlier weights shrink.
  /// `kExact` keeps the offset's rounding error out of fp32 results.
  template <bool kExact = false, int kColumns>
  ATTNKIT_DEVICE PerRow absorb(Accumulator<kColumns>& scores) {
    const float to_exponent = scale_ * kLog2E;
    PerRow top = max_, rescale, offset;
    scores.for_each([&](float score, int half, int) { top.of[half] = fmaxf(top.of[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top.of[half] = max_over<kLanesPerRow>(top.of[half]);
      rescale.of[half] = fast_exp2((max_.of[half] - top.of[half]) * to_exponent);
      offset.of[half] = top.of[half] * to_exponent;
      sum_.of[half] *= rescale.of[half];
    }
    max_ = top;

    if (kExact || fmaxf(fabsf(offset.of[0]), fabsf(offset.of[1])) > kLargestFusedOffset)
        [[unlikely]] {
      scores.for_each([&](float& score, int half, int) { score -= top.of[half]; });
      offset = {};
    }
    scores.for_each([&](float& score, int half, int) {
      score = fast_exp2(fmaf(score, to_exponent, -offset.of[half]));
      sum_.of[half] += score;
    });
    return rescale;
  }

  struct Rescales {
    PerRow own, other;
  };

  /// Takes in the same rows' softmax over other keys.
  ATTNKIT_DEVICE Rescales merge(const OnlineSoftmax& other) {
    Rescales by;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = fmaxf(max_.of[half], other.max_.of[half]);
      by.own.of[half] = fast_exp2((max_.of[half] - top) * (scale_ * kLog2E));
      by.other.of[half] = fast_exp2((other.max_.of[half] - top) * (scale_ * kLog2E));
      sum_.of[half] = sum_.of[half] * by.own.of[half] + other.sum_.of[half] * by.other.of[half];
      max_.of[half] = top;
    }
    return by;
  }

  /// A sink is one more logit with no value; -inf for none.
  ATTNKIT_DEVICE Result finish(PerRow sinks) const {
    Result result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = sum_over<kLanesPerRow>(sum_.of[half]);
      const float sink = sinks.of[half];
      const bool empty = sum == 0.0F;
      float top = max_.of[half] * scale_, shrink = 1.0F;
      if (sink != -kInfinity) {
        const float joint_top = fmaxf(top, sink);
        shrink = __expf(top - joint_top);
        sum = sum * shrink + __expf(sink - joint_top);
        top = joint_top;
      }
      result.normaliser.of[half] = empty ? 0.0F : __fdividef(shrink, sum);
      result.lse.of[half] = empty ? sink : top + __logf(sum);
    }
    return result;
  }

 protected:
  /// The fused multiply-add sees the offset's rounding error, which past this size shows in the
  /// weights and in the end overflows them.
  static constexpr float kLargestFusedOffset = 4096.0F;

  float scale_;
  PerRow max_{-FLT_MAX, -FLT_MAX};  // finite, so that a row of -inf gives weights 0 and not NaN
  PerRow sum_{};                    // this lane's columns only
};

/// With few rows in a warp, most steps bring no new maximum.
template <int kColumns>
ATTNKIT_DEVICE void rescale_if_needed(Accumulator<kColumns>& out, PerRow rescale) {
  if (__any_sync(kAllLanes, rescale.of[0] != 1.0F || rescale.of[1] != 1.0F)) out *= rescale;
}

}  // namespace attnkit::gpu
