// Linear attention and the delta rule on a GPU, with whichever kernels scan.
#pragma once

#include "cuda/linear/kernels.h"

namespace attnkit::gpu::linear {

inline constexpr Scanner kRecurrence{.scan = scan_by_recurrence,
                                     .gradients = gradients_by_recurrence,
                                     .blocks_per_multiprocessor = 1,
                                     .columns_per_block = kRecurrenceColumns,
                                     .widest_dim = kMaxGpuDim,
                                     .span = kRecurrenceSpan,
                                     .sums_heads = true,
                                     .is_tiled = false};

void forward(const Scanner& scanner, const LinearProblem& given, const LinearArrays& arrays,
             Queue& queue);

void backward(const Scanner& scanner, const LinearProblem& given,
              const LinearBackwardArrays& wanted, Queue& queue);

}  // namespace attnkit::gpu::linear
