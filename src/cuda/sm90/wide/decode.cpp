#include <numeric>

#include "cuda/sm90/wide/kernels.h"

namespace attnkit::gpu::sm90 {

DecodePlanning plan_wide_decode(const AttentionProblem& problem, Queue& queue) {
  const bool has_one_kv_head = problem.kv_heads() == 1;
  const auto launch = [&, has_one_kv_head](const DecodeParams& decode, const TensorView& k,
                                           const TensorView& v) {
    WideDecodeParams params{.plain = decode.schedule.is_plain(),
                            .fp8 = k.dtype == DType::kFloat8E4M3,
                            .decode = decode};
    if (!params.fp8 && decode.mask.step_count == 0 && k.elements() > 0) {
      params.run_length = run_length_for(decode.schedule.cache, kDecodeKeys);
    }
    if (params.run_length > 0) {
      params.maps[0] = make_tensor_map(k, false, params.run_length);
      params.maps[1] = make_tensor_map(v, false, params.run_length);
      if (has_one_kv_head) params.sharers = std::gcd(int{decode.schedule.team_size}, kWideCluster);
    }
    // Only then do several blocks read the same keys.
    params.is_bound_by_arithmetic =
        !params.fp8 && problem.mean_q_len() * (problem.heads() / problem.kv_heads()) > kUnitRows;

    if (has_one_kv_head) params.decode.k.head_stride = params.decode.v.head_stride = 0;
    with_dims<Dims::kLatents, Dims::k576, Dims::k512>(
        problem.q.dtype, dims_of(k, v), [&](auto dtype, auto dims) {
          params.run_length > 0 ? launch_wide_decode<dtype(), dims(), false>(params, queue)
                                : launch_wide_decode<dtype(), dims(), true>(params, queue);
        });
  };
  DecodePlanning planning{.blocks = queue.info().multiprocessors,
                          .launch = launch,
                          .leaves_room = false,
                          .can_relay = true};
  if (!has_one_kv_head) return planning;
  // Each imaginary KV head has the rows of one unit, or of one token if lengths vary. Their blocks
  // form a team, so they read the same keys at the same time and all but one find them in L2.
  const int tokens = problem.packing ? 1 : clamp_to(problem.q_len(), 1, int{kUnitRows});
  int group = min_of(problem.heads(), kUnitRows / tokens);
  while (problem.heads() % group != 0) --group;
  planning.dealt_kv_heads = problem.heads() / group;
  return planning;
}

}  // namespace attnkit::gpu::sm90
