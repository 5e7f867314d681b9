// Softmax attention at the usual head dims, for any GPU from compute capability 8.0 on.
#pragma once

#include "cuda/portable/tuning.h"
#include "cuda/runtime/queue.h"
#include "cuda/softmax/forward.h"
#include "cuda/softmax/statistics.h"

namespace attnkit::gpu::portable {

/// Rows of q, k, v and their like are contiguous, 16-byte aligned, and a multiple of 16 bytes long.
struct ForwardParams : gpu::ForwardParams {
  Rows q, k, v, out;
};

struct BackwardParams {
  Rows q, k, v, d_out, dq, dk, dv;
  StatisticsTable statistics;
  float* query_sums = nullptr;  ///< zeros, for each row of the statistics and each padded column
  int* turns = nullptr;  ///< zeros, if blocks add to those in order: a counter, then see tuning.h
  Workload workload;
};

void forward(const AttentionProblem& given, const ForwardArrays& arrays, Queue& queue);
void backward(const AttentionProblem& given, const BackwardArrays& arrays, Queue& queue);

/// These schedule the workload themselves.
void launch_forward(const AttentionProblem& problem, ForwardParams& params, Queue& queue);
void launch_backward(const AttentionProblem& problem, BackwardParams& params, Queue& queue);

/// A pass of its own, in 16 bits.
void bias_gradient(const AttentionProblem& problem, const BackwardParams& params,
                   const TensorView& d_bias, Queue& queue);

inline int element_bytes(const AttentionProblem& problem) {
  return static_cast<int>(size_of(problem.q.dtype));
}

inline int padded_dim(const AttentionProblem& problem) {
  return padded_dim(max_of(problem.qk_dim(), problem.v_dim()));
}

/// What the kernels that take a call are compiled for. Only the general one adds in order.
inline Features variant_for(const AttentionProblem& problem, bool backward) {
  using enum Features;
  const Features features = features_of(problem);
  if (backward && problem.deterministic) return kGeneral;
  const bool has_its_own = features == kPlain || features == kMasked ||
                           (features == kDropout && padded_dim(problem) < kWidestDim);
  return has_its_own ? features : kGeneral;
}

inline ForwardTuning forward_tuning(const AttentionProblem& problem) {
  return forward_tuning(element_bytes(problem), padded_dim(problem), variant_for(problem, false));
}

inline BackwardTuning backward_tuning(const AttentionProblem& problem) {
  return backward_tuning(element_bytes(problem), padded_dim(problem), variant_for(problem, true));
}

/// Whether the bias is read in tiles, which may need a copy of it with aligned rows.
bool stages_bias(const AttentionProblem& problem);

}  // namespace attnkit::gpu::portable
