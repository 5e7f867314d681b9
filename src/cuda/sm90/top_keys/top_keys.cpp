#include <bit>

#include "core/checks.h"
#include "cuda/ops/arrays.h"
#include "cuda/sm90/top_keys/params.h"

namespace attnkit::gpu::sm90 {
namespace {

int padded_heads(const AttentionProblem& problem) {
  return static_cast<int>(std::bit_ceil<unsigned>(max_of(problem.heads(), 8)));
}

/// Whether the average sequence would fill at most a quarter of a wide block.
bool has_few_queries(const AttentionProblem& problem) {
  const int heads = padded_heads(problem);
  return problem.mean_q_len() <= rank_tuning(heads, false).tokens(heads) / 4;
}

RankTiling tiling_of(const AttentionProblem& problem) {
  const RankTuning tuning = rank_tuning(padded_heads(problem), has_few_queries(problem));
  return {tuning.tokens(padded_heads(problem)), tuning.shortest_strip};
}

}  // namespace

void top_keys(const TopKeysProblem& problem, const TensorView& out, Queue& queue) {
  const AttentionProblem& of = problem.attention;
  RankParams params{
      .k = make_tensor_map(readable(of.k, queue), of.packing.has_value(), kRankedKeys),
      .q = Rows::of(readable(of.q, queue)),
      .weights = Rows::of(problem.weights),
      .weight_dtype = problem.weights.dtype,
      .heads = of.heads(),
      .padded_heads = padded_heads(of),
      .few_queries = has_few_queries(of),
      .pass = {}};
  const auto rank = [&](const TopKeysPass& pass) {
    params.pass = pass;
    launch_ranks(params, of.q.dtype, queue);
  };
  rank_and_select(problem, out, tiling_of(of), rank, queue);
}

std::string describe_top_keys(const AttentionProblem& problem) {
  std::string answer = text("scores in tiles of ", tiling_of(problem).tokens, " x ", kRankedKeys,
                            ", then radix selection");
  if (padded_heads(problem) > problem.heads()) {
    answer += text("; the heads are padded to ", padded_heads(problem));
  }
  if (problem.qk_dim() < kIndexerDim) answer += text("; the head dim is padded to ", kIndexerDim);
  return answer;
}

}  // namespace attnkit::gpu::sm90
