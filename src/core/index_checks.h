// Checks of the values inside index arrays.
#pragma once

#include "core/backend.h"

namespace attnkit {

/// Always checks CPU arrays. Reading GPU arrays waits for the stream, so they are checked only
/// under ATTNKIT_CHECK=1.
void check_index_values(const AttentionProblem& problem, Backend& backend);

/// On the CPU this leaves the block table to the backend, which knows exactly which keys are seen.
void check_index_values(const CacheProblem& problem, Backend& backend);

void check_index_values(const CacheWriteProblem& problem, Backend& backend);
void check_index_values(const MlaProblem& problem, Backend& backend);
void check_index_values(const TopKeysProblem& problem, Backend& backend);
void check_index_values(const LinearProblem& problem, Backend& backend);
void check_index_values(const LinearStepProblem& problem, Backend& backend);

}  // namespace attnkit
