// Softmax attention on Hopper (compute capability 9.0).
#pragma once

#include <optional>
#include <string>

#include "core/cache_problem.h"
#include "core/problem.h"
#include "cuda/common/queue.h"

namespace attnkit::gpu::sm90 {

/// Why these kernels cannot run `problem`, if they cannot.
std::optional<std::string> obstacle(const AttentionProblem& problem, const DeviceInfo& device);

std::string describe(const AttentionProblem& problem);
std::string describe(const CacheProblem& problem);

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);

/// Whether `forward` hands the problem to the decode kernel.
bool has_few_queries(const AttentionProblem& problem);
void forward_few_queries(const AttentionProblem& problem, const ForwardArrays& arrays,
                         Queue& queue);

void decode(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue);

void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);

}  // namespace attnkit::gpu::sm90
