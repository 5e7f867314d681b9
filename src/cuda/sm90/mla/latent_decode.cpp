#include <numeric>

#include "cuda/sm90/attention.h"
#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {
namespace {

DecodePlanning planning_of(bool paged, Queue& queue) {
  return {.blocks = queue.info().multiprocessors,
          .launch =
              [&, paged](const DecodeParams& decode, const TensorView& cache) {
                LatentDecodeParams params{.plain = decode.schedule.is_plain(), .decode = decode};
                const int run =
                    paged ? std::gcd(decode.schedule.cache.page_size, kDecodeKeys) : kDecodeKeys;
                if (run >= kShortestRun) {
                  params.cache = make_tensor_map(cache, false, run);
                  params.run_length = run;
                  params.sharers = std::gcd(int{decode.schedule.team_size}, kLatentCluster);
                }
                const auto launch = cache.dtype == DType::kFloat16
                                        ? launch_latent_decode<DType::kFloat16>
                                        : launch_latent_decode<DType::kBFloat16>;
                launch(params, queue);
              },
          .leaves_room = false};
}

/// Deals the query heads out to imaginary KV heads, each with the rows of one unit. Their blocks
/// form a team, so they read the same keys at the same time and all but one find them in L2.
AttentionProblem with_a_unit_for_each_head(AttentionProblem problem) {
  const int heads = problem.heads();
  int group = min_of(heads, max_of(kUnitRows / max_of(problem.q_len(), 1), 1));
  while (heads % group != 0) --group;
  for (TensorView* array : {&problem.k, &problem.v}) {
    array->shape[2] = heads / group;
    array->strides[2] = 0;
  }
  return problem;
}

}  // namespace

void latent_few_queries(const AttentionProblem& problem, const ForwardArrays& arrays,
                        Queue& queue) {
  decode_with(planning_of(false, queue), with_a_unit_for_each_head(problem), arrays, queue);
}

void latent_decode(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  CacheProblem dealt = problem;
  dealt.attention = with_a_unit_for_each_head(problem.attention);
  decode_with(planning_of(problem.cache.block_table.has_value(), queue), dealt, arrays, queue);
}

}  // namespace attnkit::gpu::sm90
