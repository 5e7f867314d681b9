// Linear attention and the delta rule in chunks, for any GPU from compute capability 8.0 on.
#pragma once

#include "cuda/linear/kernels.h"
#include "cuda/ops/arrays.h"
#include "cuda/portable/linear/tuning.h"

namespace attnkit::gpu::portable {

struct TokenArray : linear::TokenValues {
  bool has_whole_runs = false;  ///< of 8 elements, contiguous and aligned

  static TokenArray of(const TensorView& array) {
    return {TokenValues::of(array), array.shape[3] % 8 == 0 && has_aligned_rows(array)};
  }
};

struct ScanParams {
  linear::ScanPlan plan;
  TokenArray q, k, v, out;
};

struct SpanParams {
  linear::GradientPlan plan;
  TokenArray q, k, d_out, residuals, dv, dq, dk, states, d_states;
  /// What a block keeps between sweeps: `kept_sums` arrays of `chunks` x 16 x its padded dim.
  float* sums = nullptr;
  int kept_sums = 0, chunks = 0;
  int* next_span = nullptr;

  static SpanParams of(const linear::GradientArrays& arrays, const linear::GradientPlan& plan) {
    const auto array = TokenArray::of;
    return {plan,
            array(arrays.q),
            array(arrays.k),
            array(arrays.d_out),
            array(arrays.residuals),
            array(arrays.dv),
            array(arrays.dq),
            array(arrays.dk),
            array(arrays.states),
            array(arrays.d_states)};
  }
};

Precision precision_of(const AttentionProblem& problem);
linear::Scanner linear_scanner(const LinearProblem& problem);

/// Each precision has a source file of its own, so that they compile side by side.
template <Precision kPrecision>
void scan_in_chunks(const linear::Scan& scan, const linear::ScanPlan& plan, Queue& queue);
template <Precision kPrecision>
void gradients_in_chunks(const linear::GradientArrays& arrays, const linear::GradientPlan& plan,
                         Queue& queue);

}  // namespace attnkit::gpu::portable
