// Checks a call's arguments and puts them in the form that backends read.
#pragma once

#include "attnkit/attention.h"
#include "attnkit/delta.h"
#include "attnkit/linear.h"
#include "attnkit/mla.h"
#include "core/attention/problem.h"
#include "core/cache/problem.h"
#include "core/checks.h"
#include "core/linear/problem.h"
#include "core/mla/problem.h"

namespace attnkit {

/// Cached keys have a length for each sequence, of which the shape of `k` is only the limit.
enum class Keys : std::uint8_t { kGiven, kCached };

AttentionProblem describe(const AttentionInputs& inputs, const AttentionOptions& options);
CacheProblem describe(const CacheInputs& inputs, const KvCache& cache, const CacheOptions& options);
MlaProblem describe(const MlaInputs& inputs, const MlaOptions& options);
/// The problem has one KV head, whose values are the first columns of its keys' own memory.
CacheProblem describe(const TensorView& queries, const LatentCache& cache,
                      const MlaDecodeOptions& options);
LinearProblem describe(const LinearInputs& inputs, const LinearOptions& options);
LinearProblem describe(const DeltaInputs& inputs, const LinearOptions& options);
LinearStepProblem describe(const LinearProblem& tokens, const StatePool& pool);

/// The part of `describe` that follows the checks of q, k and v.
AttentionProblem describe_options(const AttentionInputs& inputs, const AttentionOptions& options,
                                  Keys keys);

/// Sets `problem.band` and `problem.mask`. The problem already has its arrays and packing.
void describe_mask(const Mask& mask, bool causal, Keys keys, AttentionProblem& problem);

/// An array with one value for each block of scores, as [sequences, heads, rows, columns].
/// Where sequences differ in length, its extents limit their lengths.
TensorView describe_score_grid(const Argument& grid, MaskExtent block, Keys keys,
                               AttentionProblem& problem);

/// Checks an array of `count` states of linear attention. `first_axis` is for the message.
void expect_states(const Argument& states, std::int64_t count, std::string_view first_axis,
                   const LinearProblem& problem);

}  // namespace attnkit
