// Softmax attention at the usual head dims, for any GPU from compute capability 8.0 on.
#pragma once

#include <string>

#include "core/attention/problem.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu::sm80 {

std::string describe_forward(const AttentionProblem& problem);

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);

}  // namespace attnkit::gpu::sm80
