// Softmax attention at the usual head dims, for any GPU from compute capability 8.0 on.
#pragma once

#include <optional>
#include <string>

#include "core/attention/problem.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu::sm80 {

/// Why these kernels leave a pass to the general ones, if they do: a phrase to follow "sm80".
std::optional<std::string> forward_obstacle(const AttentionProblem& problem);
std::optional<std::string> backward_obstacle(const AttentionProblem& problem);

std::string describe(const AttentionProblem& problem);

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);

}  // namespace attnkit::gpu::sm80
