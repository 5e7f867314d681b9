// An online softmax that keeps a row's maximum for as long as the weights stay in range. Any offset
// gives the same result, so most steps neither look for a maximum nor rescale the output.
//
// The heaviest weight is then not exactly 1, and rounding it to 16 bits would show in the output.
// So when a weight may outweigh the rest of its row, the normaliser takes that rounding in.
#pragma once

#include "cuda/common/softmax.cuh"

namespace attnkit::gpu {

/// Whole warps call everything here.
class LazySoftmax : private OnlineSoftmax {
 public:
  using OnlineSoftmax::OnlineSoftmax;

  /// Makes `weights` under the present maxima. It fails, and takes nothing in, if a row of the warp
  /// has no usable maximum or outgrows it; the scores then go to `absorb`.
  template <class Element, int kColumns>
  ATTNKIT_DEVICE bool try_absorb(Accumulator<kColumns> scores,
                                 RegisterOperand<Element, kColumns>& weights) {
    if (!has_maxima_) return false;
    const float to_exponent = scale_ * kLog2E;
    PerRow sums{-0.0F, -0.0F};  // adding to -0 takes no instruction
    scores.for_each([&](float& score, int half, int) {
      score = fast_exp2(fmaf(score, to_exponent, -(max_.of[half] * to_exponent)));
      sums.of[half] += score;
    });
    weights = narrow<Element>(scores);

    const bool light = all_within(sums, light_);
    if (!light && !all_within(sums, {kLargestWeight, kLargestWeight})) return false;
    sum_ = {sum_.of[0] + sums.of[0], sum_.of[1] + sums.of[1]};
    if (!light) {
      const PerRow rounded = sums_of(weights);
      for (int half = 0; half < 2; ++half) rounding_.of[half] += rounded.of[half] - sums.of[half];
      update_light();
    }
    return true;
  }

  template <int kColumns>
  ATTNKIT_DEVICE PerRow absorb(Accumulator<kColumns>& scores) {
    const PerRow rescale = OnlineSoftmax::absorb(scores);
    const float largest = fmaxf(fabsf(max_.of[0]), fabsf(max_.of[1]));
    has_maxima_ = __all_sync(kAllLanes, largest * (scale_ * kLog2E) <= kLargestFusedOffset);
    for (int half = 0; half < 2; ++half) rounding_.of[half] *= rescale.of[half];
    update_light();
    return rescale;
  }

  ATTNKIT_DEVICE Result finish(PerRow sinks) const {
    Result result = OnlineSoftmax::finish(sinks);
    for (int half = 0; half < 2; ++half) {
      float& normaliser = result.normaliser.of[half];
      normaliser *= 1.0F - normaliser * sum_over<kLanesPerRow>(rounding_.of[half]);
    }
    return result;
  }

 private:
  /// It fits fp16, and few scores exceed all earlier ones by so much.
  static constexpr float kLargestWeight = 16384.0F;

  ATTNKIT_DEVICE static bool all_within(PerRow values, PerRow limits) {
    return __all_sync(kAllLanes, (values.of[0] <= limits.of[0]) & (values.of[1] <= limits.of[1]));
  }

  template <class Element, int kColumns>
  ATTNKIT_DEVICE static PerRow sums_of(const RegisterOperand<Element, kColumns>& weights) {
    PerRow sums{-0.0F, -0.0F};
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const float2 pair = unpack<Element>(weights.pairs[i]);
      sums.of[i % 2] += pair.x + pair.y;
    }
    return sums;
  }

  ATTNKIT_DEVICE void update_light() {
    for (int half = 0; half < 2; ++half) {
      light_.of[half] = fminf(sum_over<kLanesPerRow>(sum_.of[half]), kLargestWeight);
    }
  }

  bool has_maxima_ = false;
  PerRow light_{};     // a lane's weights up to this sum cannot outweigh the rest of their row
  PerRow rounding_{};  // what rounding has added to this lane's heavy weights
};

}  // namespace attnkit::gpu
