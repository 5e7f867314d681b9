// A checked, normalised call of latent attention in its absorbed form.
#pragma once

#include "core/attention/problem.h"

namespace attnkit {

/// out = softmax(scale * (q · w_up_kᵀ · latentᵀ + q_rope · k_ropeᵀ)) · latent · w_up_v.
struct MlaProblem {
  /// Its q is the caller's, [batch, seq, heads, dim]. Its k and v are both the latents, as
  /// [batch, seq, 1, rank]. It has no score modifiers or sinks.
  AttentionProblem attention;
  TensorView w_up_k, w_up_v;  ///< [rank, heads, dim] and [rank, heads, v_dim]
  /// Both or neither: [batch, seq, heads, rope_dim] and [batch, seq, 1, rope_dim].
  OptionalTensor q_rope, k_rope;

  [[nodiscard]] int rank() const { return static_cast<int>(w_up_k.shape[0]); }
  [[nodiscard]] int rope_dim() const { return q_rope ? static_cast<int>(q_rope->shape[3]) : 0; }
  [[nodiscard]] int v_dim() const { return static_cast<int>(w_up_v.shape[2]); }
};

}  // namespace attnkit
