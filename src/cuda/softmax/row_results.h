// What a forward gives for each query row beside its output.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/attention/lse_terms.h"
#include "cuda/runtime/rows.h"

namespace attnkit::gpu {

struct RowValues {
  float lse = NAN, max_logit = NAN;
};

/// For a running `max` and `sum` that no sink has joined. Only the sum shows a NaN among the
/// scores.
ATTNKIT_HOST_DEVICE float max_logit_of(float max, float sum) {
  return sum == 0.0F ? -INFINITY : sum > 0.0F ? max : NAN;
}

struct RowResults {
  Rows lse, max_logit;

  static RowResults of(const ForwardArrays& arrays) {
    return {Rows::of(arrays.lse), Rows::of(arrays.max_logit)};
  }

  /// Does nothing for a row outside the sequence.
  ATTNKIT_HOST_DEVICE void store(RowValues values, const Sequence& sequence, int row,
                                 int head) const {
    if (auto* to = lse.at<float>(sequence, Axis::kQueries, row, head)) *to = values.lse;
    if (auto* to = max_logit.at<float>(sequence, Axis::kQueries, row, head)) *to = values.max_logit;
  }
};

/// The LseTerms of the rows whose lse is huge.
struct TermRows {
  Rows rows;
  std::int64_t term_stride = 0;
  float huge = 0.0F;  ///< 0 without an lse, as all rows then need their terms

  static TermRows of(const OptionalTensor& lse, const OptionalTensor& terms, DType dtype) {
    return {Rows::of(terms), terms ? terms->strides[3] : 0, lse || !terms ? huge_lse(dtype) : 0.0F};
  }
};

}  // namespace attnkit::gpu
