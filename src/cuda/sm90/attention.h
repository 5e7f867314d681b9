// Attention on Hopper (compute capability 9.0).
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/attention/problem.h"
#include "core/cache/problem.h"
#include "cuda/linear/kernels.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu::sm90 {

enum class Direction : std::uint8_t { kForward, kBackward };

/// Why these kernels cannot run `problem`, if they cannot.
std::optional<std::string> obstacle(const AttentionProblem& problem, Direction direction,
                                    const DeviceInfo& device);
std::optional<std::string> obstacle(const CacheProblem& problem, const DeviceInfo& device);
std::optional<std::string> obstacle(const LinearProblem& problem, const DeviceInfo& device);

std::string describe(const AttentionProblem& problem);
std::string describe(const CacheProblem& problem);
std::string describe(const LinearProblem& problem);

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);

/// Whether the latent decode kernel can attend to `k` and `v`: among other things, the values are
/// the first 512 of the 576 columns of one head of keys.
bool is_latent(const AttentionProblem& problem, const TensorView& k, const TensorView& v);

/// Whether a decode kernel suits the problem better than `forward`.
bool has_few_queries(const AttentionProblem& problem);
void forward_few_queries(const AttentionProblem& problem, const ForwardArrays& arrays,
                         Queue& queue);

void decode(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue);

/// Whether `backward` has read each key and value for the last time when it writes their gradients.
bool can_overwrite_keys(const AttentionProblem& problem);

void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);

linear::Scanner linear_scanner(const AttentionProblem& problem);

}  // namespace attnkit::gpu::sm90
