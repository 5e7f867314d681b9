#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {

DecodePlanning plan_decode(const AttentionProblem& problem, Queue& queue) {
  const bool fp8 = problem.k.dtype == DType::kFloat8E4M3;
  const int rows =
      min_of(problem.q_len(), kUnitRows) * min_of(problem.heads() / problem.kv_heads(), kUnitRows);
  return {
      .blocks = queue.info().multiprocessors *
                (getenv("BP") ? atoi(getenv("BP")) : decode_blocks_per_multiprocessor(decode_dim(kernel_dim(problem)), fp8, rows)) / (getenv("BD") ? atoi(getenv("BD")) : 1),
      .launch = [&, fp8](const DecodeParams& params, const TensorView&,
                         const TensorView&) { kernels_for(problem).decode(fp8, params, queue); },
      .can_merge = true};
}

}  // namespace attnkit::gpu::sm90
