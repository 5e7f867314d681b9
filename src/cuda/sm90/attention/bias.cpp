#include <utility>

#include "cuda/ops/arrays.h"
#include "cuda/sm90/kernels.h"
#include "cuda/softmax/backward.h"

namespace attnkit::gpu::sm90 {

TensorMap bias_map(const AttentionProblem& problem, int tile_rows, Queue& queue) {
  const Features features = features_of(problem);
  if (!has_any(features, Features::kBias) || !stages_bias(kernel_dims(problem), features))
    return {};
  TensorView bias = readable(*problem.bias, queue);
  // TMA broadcasts by a stride of 0.
  bias.shape[0] = problem.sequences(), bias.shape[1] = problem.heads();
  std::swap(bias.shape[1], bias.shape[2]);
  std::swap(bias.strides[1], bias.strides[2]);
  return make_tensor_map(bias, /*packed=*/false, tile_rows);
}

void bias_gradient(const AttentionProblem& problem, const Workload& workload,
                   const StatisticsTable& statistics, const BackwardArrays& arrays, Queue& queue) {
  const TensorView& d_bias = arrays.d_bias.value();
  if (problem.k_len() == 0) return fill(d_bias, 0.0F, queue);
  // Several blocks for each multiprocessor even out whatever else runs there.
  const int blocks = 4 * queue.info().multiprocessors;
  const auto plan = TiledBiasSums::of(problem, d_bias, blocks);
  const TensorView sums = place_bias_sums(problem, d_bias, plan.shape(), queue);

  const auto product = [&](const TensorView& of_queries, const TensorView& of_keys) {
    const bool packed = problem.packing.has_value();
    return BiasGradientParams::Product{make_tensor_map(of_queries, packed, TiledBiasSums::kQueries),
                                       make_tensor_map(of_keys, packed, TiledBiasSums::kKeys),
                                       static_cast<int>(of_keys.shape[3])};
  };
  const BiasGradientParams params{
      .products = {product(problem.q, problem.k), product(arrays.d_out, problem.v)},
      .statistics = statistics,
      .workload = workload,
      .plan = plan,
      .sums = ScoreArray::of(sums),
      .blocks = static_cast<int>(min_of<std::int64_t>(plan.tiles(), 4 * blocks))};
  with_constant<DType::kFloat16, DType::kBFloat16>(
      problem.q.dtype, [&](auto dtype) { launch_bias_gradient<dtype()>(params, queue); });
  deliver(d_bias, sums, queue);
}

}  // namespace attnkit::gpu::sm90
