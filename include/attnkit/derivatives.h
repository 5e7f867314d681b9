// Forward-mode and second derivatives of attention, in memory linear in the lengths. CPU only.
//
// Both recompute the probabilities from the `out` and `lse` that `attention` gave under the same
// options. A row that sees neither a key nor a sink gets zeros.
#pragma once

#include "attnkit/attention.h"

namespace attnkit {

/// A direction in which the inputs move. Each has the shape and dtype of its input, and one that is
/// absent is zero. If v is a view of the first columns of k, t_v should be such a view of t_k.
struct InputTangents {
  OptionalTensor t_q{}, t_k{}, t_v{}, t_bias{}, t_sinks{};
};

/// Like `out` and `lse`.
struct ResultTangents {
  TensorView t_out, t_lse;
};

/// Writes the derivatives of `out` and `lse` along `tangents`.
void attention_jvp(const AttentionInputs& inputs, const AttentionResults& results,
                   const InputTangents& tangents, const ResultTangents& result_tangents,
                   const AttentionOptions& options = {}, const Context& context = {});

/// Writes the derivatives of `attention_backward`'s gradients along `tangents`, with `upstream`
/// held fixed: the Hessian of `d_out . out + d_lse . lse` times the tangents. It reads the
/// `result_tangents` that `attention_jvp` gave for them. Errors call the products h_q, h_k and so
/// on.
void attention_hvp(const AttentionInputs& inputs, const AttentionResults& results,
                   const ResultGradients& upstream, const InputTangents& tangents,
                   const ResultTangents& result_tangents, const InputGradients& products,
                   const AttentionOptions& options = {}, const Context& context = {});

}  // namespace attnkit
