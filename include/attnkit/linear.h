// Linear attention with a decaying state. For each token in turn,
//   S = exp(log_gate - slope) * S + kᵀ · v,   out = scale * q · S.
//
// States are fp32, or fp64 for fp64 arrays. No result may overlap an input or another result.
#pragma once

#include <string>

#include "attnkit/context.h"
#include "attnkit/tensor.h"

namespace attnkit {

/// With cu_seqlens, arrays have one axis of tokens in place of [batch, seq].
struct LinearInputs {
  TensorView q, k;  ///< [batch, seq, heads, dim]
  TensorView v;     ///< [batch, seq, heads, v_dim]
  /// [heads] and [batch, seq, heads], each of any floating-point dtype and 0 if absent. A log_gate
  /// of -inf clears the state.
  OptionalTensor slope{}, log_gate{};
};

struct LinearOptions {
  /// [sequences, heads, dim, v_dim]: the state before the first token, 0 if absent.
  OptionalTensor state{};
  double scale = 1.0;
  /// [sequences + 1] offsets. Tokens outside every sequence get zero results and gradients.
  OptionalTensor cu_seqlens{};
};

struct LinearResults {
  TensorView out;                ///< like v
  OptionalTensor final_state{};  ///< [sequences, heads, dim, v_dim]
  /// The state before every 256th token: [batch * ceil(seq / 256), heads, dim, v_dim]. Not with
  /// cu_seqlens.
  OptionalTensor block_states{};
};

struct LinearResultGradients {
  TensorView d_out;
  OptionalTensor d_final_state{};
};

/// Each has the shape and dtype of its array, and is overwritten. The last two take extra time.
struct LinearInputGradients {
  TensorView dq, dk, dv;
  OptionalTensor d_state{}, d_slope{}, d_log_gate{};
};

/// On a GPU, dim and v_dim are at most 576.
void linear_attention(const LinearInputs& inputs, const LinearResults& results,
                      const LinearOptions& options = {}, const Context& context = {});

/// Needs no result of the forward call.
void linear_attention_backward(const LinearInputs& inputs, const LinearResultGradients& upstream,
                               const LinearInputGradients& gradients,
                               const LinearOptions& options = {}, const Context& context = {});

/// Says which kernel `linear_attention` and its backward would take.
std::string explain_linear(const LinearInputs& inputs, const LinearOptions& options = {},
                           const Context& context = {});

struct StatePool {
  TensorView states;  ///< [slots, heads, dim, v_dim]
  /// [batch]: each entry's own slot. -1 is padding, which touches nothing and gives a zero row.
  TensorView slots;
};

struct LinearDecodeOptions {
  double scale = 1.0;
};

/// One token for each batch entry, whose state is updated in place. No other array may share an
/// element with the pool.
///
/// A slot out of range or named twice throws on the CPU and under ATTNKIT_CHECK=1, before any state
/// changes. Otherwise, on a GPU, each entry with such a slot touches nothing and gives NaN.
void linear_attention_decode(const LinearInputs& inputs, const StatePool& pool,
                             const TensorView& out, const LinearDecodeOptions& options = {},
                             const Context& context = {});

}  // namespace attnkit
