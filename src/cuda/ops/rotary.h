#pragma once

#include "core/rotary/problem.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu {

/// One launch for the queries, the keys and the lengths.
void rotary_step(const RotaryProblem& problem, Queue& queue);

}  // namespace attnkit::gpu
