// What a forward gives for each query row beside its output.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/attention/lse_terms.h"
#include "cuda/runtime/rows.h"

namespace attnkit::gpu {

struct RowValues {
  float lse = NAN;
};

struct RowResults {
  Rows lse;

  static RowResults of(const ForwardArrays& arrays) { return {Rows::of(arrays.lse)}; }

  /// Does nothing for a row outside the sequence.
  ATTNKIT_HOST_DEVICE void store(RowValues values, const Sequence& sequence, int row,
                                 int head) const {
    if (auto* to = lse.at<float>(sequence, Axis::kQueries, row, head)) *to = values.lse;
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
