#pragma once

#include "core/cache/problem.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu {

/// One launch and no scratch memory, in any layout.
void write_cache(const CacheWriteProblem& problem, Queue& queue);

}  // namespace attnkit::gpu
