// Checks a call's arguments and puts them in the form that backends read.
#pragma once

#include "attnkit/attention.h"
#include "core/checks.h"
#include "core/problem.h"

namespace attnkit {

AttentionProblem describe(const AttentionInputs& inputs, const AttentionOptions& options);

/// Sets `problem.band` and `problem.mask`. The problem already has its arrays and packing.
void describe_mask(const Mask& mask, bool causal, AttentionProblem& problem);

/// An array with one value for each block of scores, as [sequences, heads, rows, columns].
/// When sequences are packed, its extents limit their lengths.
TensorView describe_score_grid(const Argument& grid, std::int64_t block_size,
                               AttentionProblem& problem);

}  // namespace attnkit
