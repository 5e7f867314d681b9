// Softmax attention on Hopper (compute capability 9.0).
#pragma once

#include <optional>
#include <string>

#include "core/problem.h"
#include "cuda/common/queue.h"

namespace attnkit::gpu::sm90 {

/// Why these kernels cannot run `problem`, if they cannot.
std::optional<std::string> obstacle(const AttentionProblem& problem, const DeviceInfo& device);

std::string describe(const AttentionProblem& problem);

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);

}  // namespace attnkit::gpu::sm90
