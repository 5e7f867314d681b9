// Attention over a cache or over selected keys, in 16 bits, for any GPU from compute capability 8.0
// on.
#pragma once

#include "cuda/gather/gather.h"
#include "cuda/portable/cache/tuning.h"
#include "cuda/portable/tuning.h"

namespace attnkit::gpu::portable {

DecodePlanning plan_decode(const AttentionProblem& problem, Queue& queue);
DecodePlanning plan_prefill(const AttentionProblem& problem, Queue& queue);
void gather_forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void gather_from_cache(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue);

inline int row_dim(std::int64_t dim, std::int64_t v_dim) {
  const auto widest = static_cast<int>(max_of(dim, v_dim));
  return widest <= kWidestDim ? padded_dim(widest) : kWideKeyDim;
}

inline int row_dim(const AttentionProblem& problem) {
  return row_dim(problem.qk_dim(), problem.v_dim());
}

inline constexpr Features kModifiers = Features::kSoftcap | Features::kAlibi | Features::kTinyUnit;

inline bool is_modified(const AttentionProblem& problem) {
  return has_any(features_of(problem), kModifiers);
}

inline RowsTuning prefill_tuning(const AttentionProblem& problem) {
  return prefill_tuning(row_dim(problem), is_modified(problem));
}

/// A gathered step takes about half as long again as a masked tile.
inline GatherStep gather_step(const AttentionProblem& problem) {
  return {.rows = gather_tuning(row_dim(problem)).rows(), .cost = 1.5};
}

}  // namespace attnkit::gpu::portable
