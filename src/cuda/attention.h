#pragma once

#include "core/attention/problem.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu {

/// Attention's backward on the kernel that dispatch picks, with whatever that kernel leaves undone.
void run_backward(const AttentionProblem& problem, const BackwardArrays& given, Queue& queue);

}  // namespace attnkit::gpu
