// The gradient of a bias, in a pass of its own: S and dP once more, and the sum of dS in registers.
// It has a fixed order and needs no atomics. The head dims pass by in panels, so one kernel takes
// them all.
#include "cuda/ops/arrays.h"
#include "cuda/portable/tile/shared_tile.cuh"
#include "cuda/runtime/element_types.cuh"
#include "cuda/softmax/backward.h"
#include "cuda/softmax/bias_sums.cuh"

namespace attnkit::gpu::portable {
namespace {

using Plan = BiasSums<kQueriesPerSlot>;

/// A block has one stage, and computes while the others of its multiprocessor load.
constexpr int kThreads = Plan::kQueries / kRowsPerWarp * kWarpSize, kBlocks = 3, kPanel = 64;

template <class Element>
struct Shared {
  SharedTile<Element, Plan::kQueries, kPanel> q, d_out;
  SharedTile<Element, Plan::kKeys, kPanel> k, v;
  RegisterImage<Plan::kKeys> bias[kThreads / kWarpSize];
};

template <class Element>
__global__ void __launch_bounds__(kThreads, kBlocks)
    bias_gradient_kernel(const __grid_constant__ BackwardParams params,
                         const __grid_constant__ Plan plan, const __grid_constant__ ScoreArray to) {
  const Workload& workload = params.workload;
  auto& shared = shared_memory<Shared<Element>>();
  const int warp = uniform(threadIdx.x / kWarpSize), warp_row = warp * kRowsPerWarp;
  const BiasTile own = plan.tile(blockIdx.x);
  shared.bias[warp].write(read_bias<Element>(workload.modifiers.bias, plan, own, warp_row));

  Accumulator<Plan::kKeys> sums{};
  const auto add_term = [&](const Sequence& sequence, int head, int query, int key, bool partial) {
    const ScoreTile<Axis::kQueries> tile{sequence, head, query + warp_row, key};
    const auto statistics = StatisticsByRow::of<kQueriesPerSlot>(params.statistics, tile);
    Sums<kRowsPerWarp, Plan::kKeys> weights{}, gradients{};
#pragma unroll 1
    for (int column = 0; column < max(params.q.columns, params.v.columns); column += kPanel) {
      const auto load = [&](auto& panel, const Rows& array, Axis axis, int of_head, int first) {
        panel.template load<kThreads>({array, sequence, axis, of_head}, first, {}, column);
      };
      __syncthreads();
      load(shared.q, params.q, Axis::kQueries, head, query);
      load(shared.k, params.k, Axis::kKeys, head / workload.group, key);
      load(shared.d_out, params.d_out, Axis::kQueries, head, query);
      load(shared.v, params.v, Axis::kKeys, head / workload.group, key);
      await_tiles();
      add_product_with_rows<kPanel>(weights, shared.q.view(warp_row), shared.k.view());  // S = Q Kᵀ
      add_product_with_rows<kPanel>(gradients, shared.d_out.view(warp_row),
                                    shared.v.view());  // dP = dO Vᵀ
    }
    const HeadModifiers<Element, Features::kGeneral> modifiers(workload.modifiers, sequence, head);
    auto bias = shared.bias[warp].read();
    add_bias_term<Features::kGeneral>(sums, weights.parts[0], gradients.parts[0], bias, workload,
                                      modifiers, statistics, tile, partial);
  };
  plan.for_each_term(own, workload.sequences, workload.mask.program.band, add_term);
  store_bias_sums<Element>(sums, to, plan, own, warp_row);
}

}  // namespace

void bias_gradient(const AttentionProblem& problem, const BackwardParams& params,
                   const TensorView& d_bias, Queue& queue) {
  if (problem.k_len() == 0) return fill(d_bias, 0.0F, queue);
  const Plan plan = Plan::of(problem, d_bias, 2 * kBlocks * queue.info().multiprocessors);
  const TensorView sums = place_bias_sums(problem, d_bias, plan.shape(), queue);
  with_16_bit_element(problem.q.dtype, [&]<class Element>(Element) {
    queue.launch(bias_gradient_kernel<Element>,
                 {plan.tiles(), kThreads, shared_bytes<Shared<Element>>()}, params, plan,
                 ScoreArray::of(sums));
  });
  deliver(d_bias, sums, queue);
}

}  // namespace attnkit::gpu::portable
