// The sums that turn the backward pass's terms into the gradients of the sinks and the bias.
#pragma once

#include <optional>
#include <span>

#include "cpu/arrays.h"
#include "cpu/schedule.h"

namespace attnkit::cpu {

/// `terms` holds each row's part, shaped as lse.
void sum_sink_terms(const TensorView& terms, const TensorView& d_sinks);

/// Shifting all of a row's scores and its sink moves only lse. So a bias that is constant along the
/// keys gets d_lse less the sink's part, exactly, where a sum over the keys would mostly cancel.
void sum_row_shifts(std::span<const Unit> units, const TensorView& lse, const OptionalTensor& d_lse,
                    const OptionalTensor& sink_terms, const TensorView& sums);

/// Zeroed memory in which to sum a gradient: the gradient itself if it has the wanted dtype.
class Accumulator {
 public:
  Accumulator(const TensorView& gradient, DType dtype, const Context& context)
      : gradient_(gradient) {
    if (gradient.dtype != dtype) temporary_.emplace(gradient, dtype);
    fill(sums(), 0, context);
  }

  [[nodiscard]] const TensorView& sums() const {
    return temporary_ ? temporary_->view() : gradient_;
  }

  void finish(const Context& context) const {
    if (temporary_) copy(temporary_->view(), gradient_, context);
  }

 private:
  TensorView gradient_;
  std::optional<TemporaryArray> temporary_;
};

}  // namespace attnkit::cpu
