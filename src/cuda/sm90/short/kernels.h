// The Hopper kernels for short sequences as host code sees them.
#pragma once

#include "cuda/runtime/divisor.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/short/tuning.h"

namespace attnkit::gpu::sm90 {

struct ShortForwardParams : gpu::ForwardParams {
  TensorMap q, k, v;  ///< in tiles of `shape.rows`
  TensorMap out;      ///< in slabs
  ShortShape shape;
  int limit = 0;  ///< see `short_limit`
  Divisor query_blocks, heads, group;
};

/// Each map is made for one slab.
struct ShortBackwardParams {
  TensorMap q, k, v, out, d_out, dq, dk, dv;
  SavedRows saved;
  Workload workload;
  Divisor bundles;  ///< of `heads_per_work` query heads
};

template <DType kDType, int kDim>
void launch_short_forward(const ShortForwardParams& params, Queue& queue);

template <DType kDType, int kDim>
void launch_short_backward(int limit, const ShortBackwardParams& params, Queue& queue);

/// These take the sequences within `limit`. All arrays have aligned rows.
void short_forward(const AttentionProblem& problem, const gpu::ForwardParams& common,
                   const TensorView& out, int limit, Queue& queue);
void short_backward(const AttentionProblem& problem, const Workload& workload,
                    const BackwardArrays& arrays, int limit, Queue& queue);

}  // namespace attnkit::gpu::sm90
