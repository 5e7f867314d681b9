#include "cuda/sm90/attention.h"
#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {
namespace {

DecodePlanning planning_of(const AttentionProblem& problem, const TensorView& k, Queue& queue) {
  const bool fp8 = k.dtype == DType::kFloat8E4M3;
  const int rows =
      min_of(problem.q_len(), kUnitRows) * min_of(problem.heads() / problem.kv_heads(), kUnitRows);
  return {queue.info().multiprocessors *
              decode_blocks_per_multiprocessor(decode_dim(kernel_dim(problem)), fp8, rows),
          [&, fp8](const DecodeParams& params, const TensorView&) {
            kernels_for(problem).decode(fp8, params, queue);
          }};
}

}  // namespace

void forward_few_queries(const AttentionProblem& problem, const ForwardArrays& arrays,
                         Queue& queue) {
  decode_with(planning_of(problem, problem.k, queue), problem, arrays, queue);
}

void decode(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  decode_with(planning_of(problem.attention, problem.cache.k, queue), problem, arrays, queue);
}

}  // namespace attnkit::gpu::sm90
