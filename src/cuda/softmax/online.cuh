// Online softmax (Milakov and Gimelshein): the running (max, sum) of a thread's two rows of scores.
//
// The maximum is exact at every step. That makes a row's heaviest weight 1, which 16 bits hold;
// a maximum that lags would add up to 12% to the output's error.
#pragma once

#include <cfloat>

#include "cuda/ptx/fragment.cuh"
#include "cuda/softmax/row_results.h"

namespace attnkit::gpu {

class OnlineSoftmax {
 public:
  struct Result {
    PerRow normaliser;  ///< turns the accumulated output into the final one
    RowValues rows[2];
    LseTerms<float> terms[2];  ///< their unit is the scale
  };

  /// The logits are `scale` times the scores, and `scale` is positive.
  ATTNKIT_DEVICE explicit OnlineSoftmax(PerRow scale) : scale_(scale) {}
  ATTNKIT_DEVICE explicit OnlineSoftmax(float scale) : scale_{scale, scale} {}

  ATTNKIT_DEVICE PerRow scale() const { return scale_; }

  /// Turns `scores` into weights. Returns the factor by which all earlier weights shrink.
  /// `kExact` keeps the offset's rounding error out of fp32 results.
  template <bool kExact = false, int kColumns>
  ATTNKIT_DEVICE PerRow absorb(Accumulator<kColumns>& scores) {
    const PerRow top = maxima(scores);
    PerRow offset = exponents(top);
    if constexpr (kExact) {
      subtract(scores, top);
      offset = {};
    } else if (any_huge(offset)) [[unlikely]] {
      subtract_where_huge(scores, top, offset);
    }
    return weigh(scores, top, offset);
  }

  /// The same bits as `absorb`, for a whole warp. Once none of its maxima is negative, scores can
  /// be compared as integers, of which Hopper takes three in an instruction.
  template <int kColumns>
  ATTNKIT_DEVICE PerRow absorb_quickly(Accumulator<kColumns>& scores) {
    PerRow top{}, offset{};
    if (ordinary_) {
      top = maxima_as_integers(scores);
      offset = exponents(top);
    }
    if (!ordinary_ || !all_ordinary(offset)) [[unlikely]] {
      top = maxima(scores);
      offset = exponents(top);
      ordinary_ = all_ordinary(offset);
      if (__any_sync(kAllLanes, any_huge(offset))) [[unlikely]] {
        subtract_where_huge(scores, top, offset);
      }
    }
    return weigh(scores, top, offset);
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
      by.own.of[half] = fast_exp2((max_.of[half] - top) * to_exponent(half));
      by.other.of[half] = fast_exp2((other.max_.of[half] - top) * to_exponent(half));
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
      const float scale = scale_.of[half];
      float top = max_.of[half] * scale, shrink = 1.0F;
      result.rows[half].max_logit = max_logit_of(top, sum);
      LseTerms<float> terms{empty ? 0.0F : max_.of[half]};
      if (sink != -kInfinity) {
        const float joint_top = fmaxf(top, sink);
        if (sink > top) {
          terms.max = __fdividef(sink, scale);
          terms.rest = sink - __fmul_rn(terms.max, scale);
        }
        shrink = __expf(top - joint_top);
        sum = sum * shrink + __expf(sink - joint_top);
        top = joint_top;
      }
      result.normaliser.of[half] = empty ? 0.0F : __fdividef(shrink, sum);
      result.rows[half].lse = empty ? sink : top + __logf(sum);
      result.terms[half] = {terms.max, terms.rest + __logf(sum)};
    }
    return result;
  }

 private:
  /// The fused multiply-add sees the offset's rounding error, which past this size shows in the
  /// weights and in the end overflows them.
  static constexpr float kLargestFusedOffset = 4096.0F;

  ATTNKIT_DEVICE static bool any_huge(PerRow offset) {
    return fmaxf(fabsf(offset.of[0]), fabsf(offset.of[1])) > kLargestFusedOffset;
  }

  /// Whether no offset in the warp is negative, huge or NaN.
  ATTNKIT_DEVICE static bool all_ordinary(PerRow offset) {
    const unsigned largest = max(__float_as_uint(offset.of[0]), __float_as_uint(offset.of[1]));
    return __all_sync(kAllLanes, largest <= __float_as_uint(kLargestFusedOffset));
  }

  template <int kColumns>
  ATTNKIT_DEVICE static void subtract(Accumulator<kColumns>& scores, PerRow top) {
    scores.for_each([&](float& score, int half, int) { score -= top.of[half]; });
  }

  /// The other row is left as it is, so that its bits do not depend on its neighbour.
  template <int kColumns>
  ATTNKIT_DEVICE static void subtract_where_huge(Accumulator<kColumns>& scores, PerRow top,
                                                 PerRow& offset) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool huge = fabsf(offset.of[half]) > kLargestFusedOffset;
      top.of[half] = huge ? top.of[half] : 0.0F;
      offset.of[half] = huge ? 0.0F : offset.of[half];
    }
    subtract(scores, top);
  }

  ATTNKIT_DEVICE float to_exponent(int half) const { return scale_.of[half] * kLog2E; }

  ATTNKIT_DEVICE PerRow exponents(PerRow scores) const {
    return {scores.of[0] * to_exponent(0), scores.of[1] * to_exponent(1)};
  }

  template <int kColumns>
  ATTNKIT_DEVICE PerRow maxima(Accumulator<kColumns>& scores) const {
    PerRow top = max_;
    scores.for_each([&](float score, int half, int) { top.of[half] = fmaxf(top.of[half], score); });
    return {max_over<kLanesPerRow>(top.of[0]), max_over<kLanesPerRow>(top.of[1])};
  }

  template <int kColumns>
  ATTNKIT_DEVICE PerRow maxima_as_integers(Accumulator<kColumns>& scores) const {
    int top[2] = {__float_as_int(max_.of[0]), __float_as_int(max_.of[1])};
    scores.for_each([&](float score, int half, int column) {
      if (column % 2 == 1) return;
      const float neighbour = scores.at(half, column + 1);
      top[half] = __vimax3_s32(top[half], __float_as_int(score), __float_as_int(neighbour));
    });
    return {__int_as_float(max_over<kLanesPerRow>(top[0])),
            __int_as_float(max_over<kLanesPerRow>(top[1]))};
  }

  template <int kColumns>
  ATTNKIT_DEVICE PerRow weigh(Accumulator<kColumns>& scores, PerRow top, PerRow offset) {
    PerRow rescale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rescale.of[half] = fast_exp2((max_.of[half] - top.of[half]) * to_exponent(half));
      sum_.of[half] *= rescale.of[half];
    }
    max_ = top;
    scores.for_each([&](float& score, int half, int) {
      score = fast_exp2(fmaf(score, to_exponent(half), -offset.of[half]));
      sum_.of[half] += score;
    });
    return rescale;
  }

  PerRow scale_;
  bool ordinary_ = false;           // the last step's maxima were, so integers are worth a try
  PerRow max_{-FLT_MAX, -FLT_MAX};  // finite, so that a row of -inf gives weights 0 and not NaN
  PerRow sum_{};                    // this lane's columns only
};

/// The later a step, and the fewer rows in a warp, the less likely is a new maximum.
template <int kColumns>
ATTNKIT_DEVICE void rescale_if_needed(Accumulator<kColumns>& out, PerRow rescale) {
  if (__any_sync(kAllLanes, rescale.of[0] != 1.0F || rescale.of[1] != 1.0F)) out *= rescale;
}

}  // namespace attnkit::gpu
