// Checked, normalised calls of linear attention, and the scans that they come down to.
#pragma once

#include <utility>

#include "core/attention/problem.h"

namespace attnkit {

/// S = exp(log_gate - slope) * S + kᵀ · v, then out = scale * q · S, for each token in turn.
struct LinearProblem {
  /// Holds q, k and v, with the same batch, length and heads, their packing and the scale.
  AttentionProblem attention;
  OptionalTensor slope;     ///< [heads], of any floating-point dtype
  OptionalTensor log_gate;  ///< [batch, seq, heads], of any floating-point dtype
  /// [sequences, heads, dim, v_dim]. Every state is fp32, or fp64 for fp64 arrays.
  OptionalTensor state;
};

struct LinearArrays {
  static constexpr int kTokensPerBlock = 256;

  TensorView out;
  OptionalTensor final_state;
  /// Not when packed: the state before each block of tokens, [batch * blocks, heads, dim, v_dim].
  OptionalTensor block_states;
};

/// Each gradient has the shape and dtype of its array, and is overwritten.
struct LinearBackwardArrays {
  TensorView d_out;
  OptionalTensor d_final_state;
  TensorView dq, dk, dv;
  OptionalTensor d_state, d_slope, d_log_gate;
};

/// One token for each batch entry, which updates `state[slots[entry]]` in place.
struct LinearStepProblem : LinearProblem {
  TensorView slots;  ///< [batch], int32 or int64; -1 is padding
};

/// One pass over the tokens: S += write_scale * kᵀ · v, then out = read_scale * q · S. A token's
/// decay applies to S before that, or after it when the pass runs in reverse.
struct Scan {
  TensorView q, k, v, out;
  OptionalTensor first_state, last_state;
  bool reverse = false;
  double read_scale = 1.0, write_scale = 1.0;
};

inline OptionalTensor transposed(OptionalTensor state) {
  if (state) {
    std::swap(state->shape[2], state->shape[3]);
    std::swap(state->strides[2], state->strides[3]);
  }
  return state;
}

inline Scan forward_scan(const LinearProblem& problem, const LinearArrays& arrays) {
  const AttentionProblem& of = problem.attention;
  return {of.q, of.k, of.v, arrays.out, problem.state, arrays.final_state, false, of.scale, 1.0};
}

/// dq reads the state from its other side. dv and dk read the state's gradient, which obeys the
/// same recurrence backwards, from either side.
struct GradientScans {
  Scan dq, dv, dk;
};

inline GradientScans gradient_scans(const LinearProblem& problem,
                                    const LinearBackwardArrays& arrays) {
  const AttentionProblem& of = problem.attention;
  const TensorView& d_out = arrays.d_out;
  const OptionalTensor& d_last = arrays.d_final_state;
  return {.dq = {d_out, of.v, of.k, arrays.dq, transposed(problem.state), {}, false, of.scale, 1.0},
          .dv = {of.k, of.q, d_out, arrays.dv, d_last, arrays.d_state, true, 1.0, of.scale},
          .dk = {of.v, d_out, of.q, arrays.dk, transposed(d_last), {}, true, 1.0, of.scale}};
}

}  // namespace attnkit
