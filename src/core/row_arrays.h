// Checks arrays that hold one value, or one vector, for each query row, and gradients.
#pragma once

#include "attnkit/attention.h"
#include "core/attention/problem.h"
#include "core/checks.h"

namespace attnkit {

enum class Access : std::uint8_t { kRead, kWrite };

/// `q` is the caller's array, which has no batch axis when packed.
class RowArrays {
 public:
  RowArrays(const TensorView& q, const AttentionProblem& problem)
      : RowArrays(q, problem, problem.v_dim()) {}

  RowArrays(const TensorView& q, const AttentionProblem& problem, int out_dim)
      : q_("q", q),
        out_shape_(q.shape),
        lse_dtype_(problem.fp64_arithmetic ? DType::kFloat64 : DType::kFloat32) {
    out_shape_[q.rank - 1] = out_dim;
  }

  [[nodiscard]] TensorView like_out(std::string_view name, const TensorView& view,
                                    Access access) const {
    const Argument array(name, view);
    array.expect_dtype_of(q_);
    check(array, q_.view().rank, access);
    return with_rank(view, 4);
  }

  [[nodiscard]] OptionalTensor like_lse(std::string_view name, const OptionalTensor& view,
                                        Access access) const {
    if (!view) return std::nullopt;
    const Argument array(name, *view);
    array.expect_dtype(lse_dtype_);
    check(array, q_.view().rank - 1, access);
    return with_rank(*view, 3);
  }

  [[nodiscard]] OptionalTensor like_lse_terms(const OptionalTensor& view, Access access) const {
    if (!view) return std::nullopt;
    const Argument array("lse_terms", *view);
    array.expect_dtype(lse_dtype_);
    RowArrays of_pairs = *this;
    of_pairs.out_shape_[q_.view().rank - 1] = 2;
    of_pairs.check(array, q_.view().rank, access);
    return with_rank(*view, 4);
  }

  [[nodiscard]] ForwardArrays attention_results(const AttentionResults& results) const {
    if (results.lse_terms && !results.lse) refuse("lse", "an array to go with lse_terms", "none");
    return {.out = like_out("out", results.out, Access::kWrite),
            .lse = like_lse("lse", results.lse, Access::kWrite),
            .max_logit = like_lse("max_logit", results.max_logit, Access::kWrite),
            .lse_terms = like_lse_terms(results.lse_terms, Access::kWrite)};
  }

  /// For the other operations.
  [[nodiscard]] ForwardArrays results(const AttentionResults& results) const {
    if (results.lse_terms || results.keep_mask_plan || results.max_logit) {
      refuse("results", "out and lse alone", "more, which only attention gives");
    }
    return attention_results(results);
  }

 private:
  void check(const Argument& array, int rank, Access access) const {
    array.expect_device_of(q_);
    array.expect_shape(Extents(out_shape_).first(rank));
    if (access == Access::kWrite) array.expect_writable();
  }

  Argument q_;
  std::array<std::int64_t, TensorView::kMaxRank> out_shape_;
  DType lse_dtype_;
};

/// Checks that `gradient` is like `input` and writable, and gives it `rank` axes.
inline TensorView gradient_of(const Argument& input, const Argument& gradient, int rank = 4) {
  gradient.expect_like(input);
  gradient.expect_writable();
  return with_rank(gradient.view(), rank);
}

/// Checks an optional array that is like an optional input, and gives it `rank` axes. It may
/// broadcast: an axis of extent 1 gets stride 0.
inline OptionalTensor like_optional(std::string_view input_name, const OptionalTensor& input,
                                    std::string_view name, const OptionalTensor& view, int rank,
                                    Access access) {
  if (!view) return std::nullopt;
  if (!input) refuse(input_name, text("an array to go with ", name), "none");
  const Argument array(name, *view);
  array.expect_like({input_name, *input});
  if (access == Access::kWrite) array.expect_writable();
  return broadcasting(with_rank(*view, rank));
}

inline OptionalTensor optional_gradient_of(std::string_view name, const OptionalTensor& input,
                                           const OptionalTensor& gradient, int rank) {
  return like_optional(name, input, std::string("d_").append(name), gradient, rank, Access::kWrite);
}

}  // namespace attnkit
