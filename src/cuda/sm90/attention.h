// Attention on Hopper (compute capability 9.0).
#pragma once

#include <string>

#include "core/attention/problem.h"
#include "core/cache/problem.h"
#include "cuda/linear/kernels.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu::sm90 {

std::string describe_forward(const AttentionProblem& problem);
std::string describe_backward(const AttentionProblem& problem);

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);

void forward_few_queries(const AttentionProblem& problem, const ForwardArrays& arrays,
                         Queue& queue);
void decode(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue);

/// The same two where the values are the first 512 of the 576 columns of one head of keys.
void latent_few_queries(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void latent_decode(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue);

/// Whether `backward` has read each key and value for the last time when it writes their gradients.
bool can_overwrite_keys(const AttentionProblem& problem);

void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);

linear::Scanner linear_scanner(const AttentionProblem& problem);

}  // namespace attnkit::gpu::sm90
