// The Hopper kernels for selected keys as host code sees them.
#pragma once

#include "cuda/gather/gather.h"
#include "cuda/sm90/wide/kernels.h"

namespace attnkit::gpu::sm90 {

/// Numbers the rows of k and v, through all their pages, so that one multiplication finds a row.
struct RowNumbering {
  int per_page = 0, per_row = 1;
  int bytes[2] = {};  ///< for each number, in k and in v

  /// None for strides that are too large, or unlike in k and v.
  static std::optional<RowNumbering> of(const TensorView& k, const TensorView& v, bool paged);
};

struct ListParams : GatherParams {
  RowNumbering numbering;
  bool in_waves = false;  ///< see waves.cuh
};

/// Adds `factor` times the product of one kind of saved scores, transposed, with `rows`.
struct ScatterTerm {
  Rows rows;       ///< q or d_out
  int scores = 0;  ///< 0 for dS and 1 for P
  float factor = 1.0F;
};

struct ScatterParams {
  Lists lists;
  SavedSteps saved;
  KeySums sums;
  ScatterTerm terms[2];
  int term_count = 1;

  int ranges = 1;  ///< into which each list's steps are cut
};

template <DType kDType, Dims kDims>
void launch_gather_attention(bool backward, const ListParams& params, Queue& queue);

template <DType kDType>
void launch_scatter(const ScatterParams& params, Queue& queue);

void gather_forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void gather_from_cache(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue);
void gather_backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);

}  // namespace attnkit::gpu::sm90
