// The arrays of attention's forward-mode and second derivatives, checked and normalised.
#pragma once

#include "core/attention/problem.h"

namespace attnkit {

/// Each is normalised as the array of that name is. One that is absent is zero.
struct Tangents {
  OptionalTensor q, k, v, bias, sinks;
  TensorView out, lse;

  [[nodiscard]] bool move_scores() const { return q || k || bias; }
};

/// The call reads `results`, which has an lse, and writes the tangents of out and lse.
struct JvpArrays {
  ForwardArrays results;
  Tangents tangents;
};

/// The call reads every tangent, and writes the tangents of the gradients in their place.
struct HvpArrays {
  BackwardArrays backward;
  Tangents tangents;
};

}  // namespace attnkit
