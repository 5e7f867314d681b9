#include <numeric>

#include "cuda/ops/arrays.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

DecodePlanning ordinary_planning(const AttentionProblem& problem, const TensorView& k,
                                 Queue& queue) {
  const bool fp8 = k.dtype == DType::kFloat8E4M3;
  const int rows =
      min_of(problem.q_len(), kUnitRows) * min_of(problem.heads() / problem.kv_heads(), kUnitRows);
  return {queue.info().multiprocessors *
              decode_blocks_per_multiprocessor(decode_dim(kernel_dim(problem)), fp8, rows),
          [&, fp8](const DecodeParams& params, const TensorView&) {
            kernels_for(problem).decode(fp8, params, queue);
          }};
}

DecodePlanning latent_planning(bool paged, Queue& queue) {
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

bool has_few_queries(const AttentionProblem& problem) {
  if (is_latent(problem, problem.k, problem.v)) return problem.q_len() <= kMostDecodedQueries;
  return suits_decoding(problem);
}

bool is_latent(const AttentionProblem& problem, const TensorView& k, const TensorView& v) {
  const auto same_stride = [&](int axis) {
    return k.shape[axis] == 1 || k.strides[axis] == v.strides[axis];
  };
  return k.shape[3] == kLatentWidth && v.shape[3] == kLatentRank && k.shape[2] == 1 &&
         k.data == v.data && same_stride(0) && same_stride(1) && same_stride(3) &&
         k.dtype == problem.q.dtype && k.elements() > 0 && problem.heads() > 0 &&
         has_aligned_rows(k) && features_of(problem) == Features::kPlain && !problem.packing;
}

void forward_few_queries(const AttentionProblem& problem, const ForwardArrays& arrays,
                         Queue& queue) {
  if (is_latent(problem, problem.k, problem.v)) {
    decode_with(latent_planning(false, queue), with_a_unit_for_each_head(problem), arrays, queue);
  } else {
    decode_with(ordinary_planning(problem, problem.k, queue), problem, arrays, queue);
  }
}

void decode(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  const KvCache& cache = problem.cache;
  if (is_latent(problem.attention, cache.k, cache.v)) {
    CacheProblem dealt = problem;
    dealt.attention = with_a_unit_for_each_head(problem.attention);
    decode_with(latent_planning(cache.block_table.has_value(), queue), dealt, arrays, queue);
  } else {
    decode_with(ordinary_planning(problem.attention, cache.k, queue), problem, arrays, queue);
  }
}

}  // namespace attnkit::gpu::sm90
