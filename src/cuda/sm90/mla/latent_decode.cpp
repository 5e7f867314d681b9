#include <numeric>

#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {

DecodePlanning plan_latent_decode(const AttentionProblem& problem, Queue& queue) {
  const auto launch = [&](const DecodeParams& decode, const TensorView& cache, const TensorView&) {
    LatentDecodeParams params{.plain = decode.schedule.is_plain(), .decode = decode};
    const CacheIndex& index = decode.schedule.cache;
    const int run = index.table.data ? std::gcd(index.page_size, kDecodeKeys) : kDecodeKeys;
    if (run >= kShortestRun) {
      params.cache = make_tensor_map(cache, false, run);
      params.run_length = run;
      params.sharers = std::gcd(int{decode.schedule.team_size}, kLatentCluster);
    }
    with_constant<DType::kFloat16, DType::kBFloat16>(
        cache.dtype, [&](auto dtype) { launch_latent_decode<dtype()>(params, queue); });
  };
  // Each imaginary KV head has the rows of one unit. Their blocks form a team, so they read the
  // same keys at the same time and all but one find them in L2.
  int group = min_of(problem.heads(), max_of(kUnitRows / max_of(problem.q_len(), 1), 1));
  while (problem.heads() % group != 0) --group;
  return {.blocks = queue.info().multiprocessors,
          .launch = launch,
          .leaves_room = false,
          .dealt_kv_heads = problem.heads() / group};
}

}  // namespace attnkit::gpu::sm90
