// What the backward pass subtracts from a row's scores to find the weights that the forward used.
#pragma once

#include <limits>
#include <optional>

#include "cpu/lse.h"
#include "cpu/operations.h"

namespace attnkit::cpu {

template <class T>
class Normalisers {
 public:
  /// Repeats the forward pass if some lse is huge and its terms were not saved.
  Normalisers(const AttentionProblem& problem, const BackwardArrays& arrays, const Context& context)
      : arrays_(arrays),
        limit_(huge_lse(problem.fp64_arithmetic ? DType::kFloat64 : problem.q.dtype)) {
    if (arrays.lse_terms || !any_is_huge()) return;
    // Only the scores matter, so one column of the values will do.
    AttentionProblem scores = problem;
    scores.v = slice(problem.v, 3, 0, 1);
    scores.dropout = {};
    const TemporaryArray out(slice(arrays.out, 3, 0, 1), arrays.out.dtype);
    own_terms_ = terms_like(arrays.lse, kDTypeOf<T>);
    forward<T>(scores, {.out = out.view(), .lse_terms = own_terms_->view()}, context);
  }

  /// `max` is 0 unless the row's lse is huge.
  [[nodiscard]] LseTerms<T> of(const Index& row) const {
    constexpr T kTolerance = kSameKernelEpsilons * std::numeric_limits<T>::epsilon();
    const T lse = read_at<T>(arrays_.lse, row);
    if (is_huge(lse, limit_)) {
      if (own_terms_) return read_terms<T>(own_terms_->view(), row).under(lse, 1, kTolerance);
      if (arrays_.lse_terms) return read_terms<T>(*arrays_.lse_terms, row);
    }
    return {0, lse};
  }

 private:
  [[nodiscard]] bool any_is_huge() const {
    const TensorView& lse = arrays_.lse;
    for (std::int64_t batch = 0; batch < lse.shape[0]; ++batch) {
      for (std::int64_t head = 0; head < lse.shape[2]; ++head) {
        const std::int64_t first = offset_of(lse, {batch, 0, head});
        for (std::int64_t token = 0; token < lse.shape[1]; ++token) {
          const T value = static_cast<const T*>(lse.data)[first + token * lse.strides[1]];
          if (is_huge(value, limit_)) return true;
        }
      }
    }
    return false;
  }

  const BackwardArrays& arrays_;
  float limit_;
  std::optional<TemporaryArray> own_terms_;  ///< of the keys that this call holds
};

}  // namespace attnkit::cpu
