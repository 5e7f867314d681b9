#pragma once

#include <span>

#include "core/attention/problem.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu {

void merge(std::span<const Partial> parts, const Partial& merged, Queue& queue);

void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                    std::span<const Partial> d_parts, Queue& queue);

}  // namespace attnkit::gpu
