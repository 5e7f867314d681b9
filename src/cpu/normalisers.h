// What the derivatives subtract from a row's scores to find the weights that the forward used.
#pragma once

#include <cmath>
#include <limits>
#include <optional>

#include "cpu/kernels.h"
#include "cpu/lse.h"
#include "cpu/operations.h"
#include "cpu/panel.h"

namespace attnkit::cpu {

template <class T>
class Normalisers {
 public:
  /// Repeats the forward pass if some lse is huge and its terms were not saved.
  Normalisers(const AttentionProblem& problem, const ForwardArrays& arrays, const Context& context)
      : lse_(*arrays.lse),
        saved_terms_(arrays.lse_terms),
        limit_(huge_lse(problem.fp64_arithmetic ? DType::kFloat64 : problem.q.dtype)) {
    if (arrays.lse_terms || !any_is_huge()) return;
    // Only the scores matter, so one column of the values will do.
    AttentionProblem scores = problem;
    scores.v = slice(problem.v, 3, 0, 1);
    scores.dropout = {};
    const TemporaryArray out(slice(arrays.out, 3, 0, 1), arrays.out.dtype);
    own_terms_ = terms_like(lse_, kDTypeOf<T>);
    forward<T>(scores, {.out = out.view(), .lse_terms = own_terms_->view()}, context);
  }

  /// `max` is 0 unless the row's lse is huge.
  [[nodiscard]] LseTerms<T> of(const Index& row) const {
    constexpr T kTolerance = kSameKernelEpsilons * std::numeric_limits<T>::epsilon();
    const T lse = read_at<T>(lse_, row);
    if (is_huge(lse, limit_)) {
      if (own_terms_) return read_terms<T>(own_terms_->view(), row).under(lse, 1, kTolerance);
      if (saved_terms_) return read_terms<T>(*saved_terms_, row);
    }
    return {0, lse};
  }

 private:
  [[nodiscard]] bool any_is_huge() const {
    const TensorView& lse = lse_;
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

  TensorView lse_;
  OptionalTensor saved_terms_;
  float limit_;
  std::optional<TemporaryArray> own_terms_;  ///< of the keys that this call holds
};

/// Those of one panel. A row that saw nothing gets weights of 0.
template <class T>
class PanelNormalisers {
 public:
  void load(const Normalisers<T>& normalisers, const Panel& panel) {
    max_ = {};
    rest_ = for_every_row(kInfinity);
    has_max_ = false;
    for (int row = 0; row < panel.rows; ++row) {
      const LseTerms<T> terms = normalisers.of(panel.index_of(row));
      if (terms.rest == -kInfinity) continue;
      max_.at[row] = terms.max;
      rest_.at[row] = terms.rest;
      has_max_ |= terms.max != 0;
    }
  }

  [[nodiscard]] bool is_empty(int row) const { return rest_.at[row] == kInfinity; }

  /// Rows that saw nothing read as zeros, whatever they hold.
  [[nodiscard]] ArrayRows rows_in(const TensorView& array, const Panel& panel) const {
    ArrayRows rows = panel.rows_in(array);
    for (int row = 0; row < panel.rows; ++row) {
      if (is_empty(row)) rows.starts[row] = nullptr;
    }
    return rows;
  }

  /// Leaves `rest()` to be subtracted from the scores. Returns the scale that they still lack.
  T remove_max(const TileKernels<T>& kernels, Tile<T>& scores, T scale,
               const Extent& extent) const {
    if (!has_max_) return scale;
    if (scale != 1) kernels.scale(scores, extent, scale);
    kernels.lower(scores, extent, max_);
    return 1;
  }

  [[nodiscard]] const PerRow<T>& rest() const { return rest_; }

  [[nodiscard]] T sink_weight(const AttentionProblem& problem, const Panel& panel, int row) const {
    const T sink = read_at<T>(*problem.sinks, {panel.head(row)});
    return std::exp((sink - max_.at[row]) - rest_.at[row]);
  }

 private:
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  PerRow<T> max_, rest_;
  bool has_max_ = false;  ///< most panels' are all 0
};

}  // namespace attnkit::cpu
