// Softmax attention for any GPU from compute capability 8.0 on, in any dtype and head dims.
#pragma once

#include "core/mla/problem.h"
#include "cuda/decode/decode.h"

namespace attnkit::gpu::general {

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);
DecodePlanning plan_decode(const AttentionProblem& problem, Queue& queue);

void gather_forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void gather_from_cache(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue);
void gather_backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);

/// The absorbed form of latent attention, in one launch.
void latent_forward(const MlaProblem& problem, const ForwardArrays& arrays, Queue& queue);

}  // namespace attnkit::gpu::general
