// Softmax attention for any GPU from compute capability 8.0 on, in any dtype and head dims.
#pragma once

#include <optional>
#include <string>

#include "core/attention/problem.h"
#include "core/cache/problem.h"
#include "core/mla/problem.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu::general {

/// Why these kernels cannot run `problem`, if they cannot.
std::optional<std::string> obstacle(const AttentionProblem& problem, const DeviceInfo& device);

/// How the kernels would run a call: a phrase, and notes on what slows it down.
std::string describe(const AttentionProblem& problem, bool with_backward);
std::string describe(const CacheProblem& problem);
std::string describe(const MlaProblem& problem);

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);

/// For a problem that `suits_decoding`.
void forward_few_queries(const AttentionProblem& problem, const ForwardArrays& arrays,
                         Queue& queue);

void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);

void decode(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue);

/// The absorbed form of latent attention, in one launch.
void latent_forward(const MlaProblem& problem, const ForwardArrays& arrays, Queue& queue);

}  // namespace attnkit::gpu::general
