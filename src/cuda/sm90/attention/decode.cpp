#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {

DecodePlanning plan_decode(const AttentionProblem& problem, Queue& queue) {
  const bool fp8 = problem.k.dtype == DType::kFloat8E4M3;
  const int dim = decode_dim(cache_dim(problem)), multiprocessors = queue.info().multiprocessors;
  const int rows = min_of(problem.mean_q_len(), kUnitRows) *
                   min_of(problem.heads() / problem.kv_heads(), kUnitRows);
  const auto blocks = [&](bool waits_for_pages) {
    return multiprocessors * decode_blocks_per_multiprocessor(dim, fp8, rows, waits_for_pages);
  };
  // Few units are over too soon to gain, and rows that end inside a line of L2 lose.
  const bool pages_show =
      std::int64_t{problem.sequences()} * problem.kv_heads() * 2 > multiprocessors &&
      problem.qk_dim() == dim;
  return {
      .blocks = blocks(false),
      .launch = [&, fp8](const DecodeParams& params, const TensorView&,
                         const TensorView&) { kernels_for(problem).decode(fp8, params, queue); },
      .can_merge = true,
      .blocks_for_pages = blocks(pages_show)};
}

}  // namespace attnkit::gpu::sm90
