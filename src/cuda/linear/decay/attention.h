// Linear attention on a GPU, with whichever kernel scans.
#pragma once

#include "cuda/linear/kernels.h"

namespace attnkit::gpu::linear {

inline constexpr Scanner kRecurrence{scan_by_recurrence, 2};

void forward(const Scanner& scanner, const LinearProblem& given, const LinearArrays& arrays,
             Queue& queue);

void backward(const Scanner& scanner, const LinearProblem& given,
              const LinearBackwardArrays& wanted, Queue& queue);

}  // namespace attnkit::gpu::linear
