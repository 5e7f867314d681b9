// What every backward does to its results before and after its kernels run.
#pragma once

#include <array>
#include <cstdint>

#include "core/attention/problem.h"
#include "cuda/runtime/queue.h"
#include "cuda/softmax/forward.h"
#include "cuda/softmax/statistics.h"

namespace attnkit::gpu {

/// The whole backward of a call with no queries.
void clear_gradients(const BackwardArrays& arrays, Queue& queue);

/// The LseTerms of all rows, by a `forward` whose scores round as the backward's do. It runs only
/// if some lse turns out to be huge, and uses dq as scratch memory.
TensorView recover_lse_terms(Forward forward, AttentionProblem problem,
                             const BackwardArrays& arrays, Queue& queue);

/// For a kernel whose scores are `logits`, or else products that it has yet to scale.
StatisticsTable allocate_statistics(const AttentionProblem& problem, int tile_rows, bool logits,
                                    Queue& queue);

/// Points the gradients of `written` at arrays that a kernel can write, with `key_heads` heads of
/// dk and dv for `finish_gradients` to sum by group. Returns what `prepare_sequences` does.
SequenceTable prepare_gradients(const AttentionProblem& problem, BackwardArrays& written,
                                int key_heads, Queue& queue);

/// Moves each gradient that was `written` elsewhere into the caller's `arrays`, and makes the
/// sinks'.
void finish_gradients(const AttentionProblem& problem, const BackwardArrays& arrays,
                      const BackwardArrays& written, const StatisticsTable& statistics,
                      Queue& queue);

/// Where a kernel writes `BiasSums` of this shape: `d_bias` itself, or scratch memory to `deliver`.
TensorView place_bias_sums(const AttentionProblem& problem, const TensorView& d_bias,
                           const std::array<std::int64_t, 4>& shape, Queue& queue);

}  // namespace attnkit::gpu
