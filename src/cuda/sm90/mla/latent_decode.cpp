#include <numeric>

#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {

DecodePlanning plan_latent_decode(const AttentionProblem& problem, Queue& queue) {
  const auto launch = [&](const DecodeParams& decode, const TensorView& cache, const TensorView&) {
    LatentDecodeParams params{.plain = decode.schedule.is_plain(),
                              .fp8 = cache.dtype == DType::kFloat8E4M3,
                              .decode = decode};
    const bool general = params.fp8 || decode.mask.step_count > 0;
    params.run_length = general ? 0 : run_length_for(decode.schedule.cache, kDecodeKeys);
    if (params.run_length > 0) {
      params.cache = make_tensor_map(cache, false, params.run_length);
      params.sharers = std::gcd(int{decode.schedule.team_size}, kLatentCluster);
    }
    with_constant<DType::kFloat16, DType::kBFloat16>(problem.q.dtype, [&](auto dtype) {
      general ? launch_latent_decode<dtype(), true>(params, queue)
              : launch_latent_decode<dtype(), false>(params, queue);
    });
  };
  // Each imaginary KV head has the rows of one unit, or of one token if lengths vary. Their blocks
  // form a team, so they read the same keys at the same time and all but one find them in L2.
  const int tokens = problem.packing ? 1 : clamp_to(problem.q_len(), 1, int{kUnitRows});
  int group = min_of(problem.heads(), kUnitRows / tokens);
  while (problem.heads() % group != 0) --group;
  return {.blocks = queue.info().multiprocessors,
          .launch = launch,
          .leaves_room = false,
          .dealt_kv_heads = problem.heads() / group};
}

}  // namespace attnkit::gpu::sm90
