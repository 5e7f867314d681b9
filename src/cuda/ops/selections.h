// The tables of a mask's selections.
#pragma once

#include "core/mask/selection.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu {

void sort_selections(const SelectionJob& job, Queue& queue);
void fill_selection_bits(const SelectionBits& bits, Queue& queue);

}  // namespace attnkit::gpu
