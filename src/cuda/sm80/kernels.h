// Softmax attention at the usual head dims, for any GPU from compute capability 8.0 on.
#pragma once

#include "cuda/runtime/queue.h"
#include "cuda/sm80/tuning.h"
#include "cuda/softmax/forward.h"
#include "cuda/softmax/statistics.h"

namespace attnkit::gpu::sm80 {

/// Rows of q, k, v and their like are contiguous, 16-byte aligned, and a multiple of 16 bytes long.
struct ForwardParams : gpu::ForwardParams {
  Rows q, k, v, out;
};

struct BackwardParams {
  Rows q, k, v, d_out, dq, dk, dv;
  StatisticsTable statistics;
  float* query_sums = nullptr;  ///< zeros, for each row of the statistics and each padded column
  Workload workload;
};

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);

/// These schedule the workload themselves.
void launch_forward(const AttentionProblem& problem, ForwardParams& params, Queue& queue);
void launch_backward(const AttentionProblem& problem, BackwardParams& params, Queue& queue);

inline int element_bytes(const AttentionProblem& problem) {
  return static_cast<int>(size_of(problem.q.dtype));
}

inline int padded_dim(const AttentionProblem& problem) {
  return padded_dim(max_of(problem.qk_dim(), problem.v_dim()));
}

}  // namespace attnkit::gpu::sm80
