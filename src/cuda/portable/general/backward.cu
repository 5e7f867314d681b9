// The backward pass. A block keeps a tile of one axis while the other axis passes by, and forms
// S = q · kᵀ and dP = d_out · vᵀ with the kept axis as rows. Each gradient has its own launches:
//   dq += dS · k   with queries kept;   dk += dS · q   and   dv += P · d_out   with keys kept.
// So has a bias's. One thread makes each element of them, in a fixed order.
#include "cuda/ops/arrays.h"
#include "cuda/ops/packing.h"
#include "cuda/portable/general/attention.h"
#include "cuda/portable/general/route.cuh"
#include "cuda/portable/general/stream.cuh"
#include "cuda/softmax/backward.h"
#include "cuda/softmax/bias_sums.cuh"
#include "cuda/softmax/gradient.cuh"

namespace attnkit::gpu::general {
namespace {

struct BackwardParams {
  Operands operands;  ///< with no second product, the gradient is dv
  Matrix gradient;
  KeptTiles tiles;
  StatisticsTable statistics;
  Workload workload;
};

template <Axis kKept>
ATTNKIT_DEVICE auto statistics_of(const StatisticsTable& table, const ScoreTile<kKept>& tile) {
  if constexpr (kKept == Axis::kQueries) {
    return StatisticsByRow::of<kTileRows>(table, tile);
  } else {
    return StatisticsByColumn<kTileRows>{
        table.tile<kTileRows>(table.index_of(tile.sequence, tile.head, tile.first_column))};
  }
}

/// Turns S into P and dP into dS. It goes a few columns at a time, as there are no registers for a
/// whole tile of softcap derivatives. `kOfLogits` stops short of those.
template <class Element, bool kOfLogits = false, Axis kKept>
ATTNKIT_DEVICE void differentiate(Scores& scores, Scores& d_weights, const BackwardParams& params,
                                  const ScoreTile<kKept>& tile, bool partial,
                                  const Visibility<kTileRows>& visible) {
  constexpr int kWidth = 16;
  const HeadModifiers<Element, Features::kGeneral> modifiers(params.workload.modifiers,
                                                             tile.sequence, tile.head);
  const auto statistics = statistics_of(params.statistics, tile);
#pragma unroll
  for (int first = 0; first < kTileRows; first += kWidth) {
    auto &weights = scores.columns<kWidth>(first), &gradients = d_weights.columns<kWidth>(first);
    const ScoreTile<kKept> part = tile.shifted(first);
    const auto cap_slopes = modifiers.apply(weights, part);
    if (partial | (statistics.has_maxima() != 0)) {
      subtract_maxima(weights, statistics, first);
      visible.apply(weights, first);
    }
    weights.for_each([&](float& weight, int half, int column) {
      weight = fast_exp2((weight - statistics.lse(half, first + column)) * kLog2E);
    });
    to_logit_gradients(gradients, weights, statistics, first, part, modifiers);
    if constexpr (!kOfLogits) gradients *= cap_slopes;
  }
}

template <class Element, Axis kKept>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    backward_kernel(const __grid_constant__ BackwardParams params, Range slab) {
  const ScoreModifiers& modifiers = params.workload.modifiers;
  const bool makes_dv = kKept == Axis::kKeys && params.operands.kept[1].columns == 0;
  const Work work = params.tiles.work(params.workload.sequences, blockIdx.x);
  if (work.first >= length_of(work.sequence, kKept)) return;

  TileRoute<kKept> route(params.workload, work);
  ChunkStream<Element, TileRoute<kKept>> stream(params.operands, route, slab);
  Accumulator<kBackwardSlab<Element>> sums{};
  for (auto step = route.start(); step.exists(); step = route.after(step)) {
    Scores weights{}, gradients{};
    // S = Q Kᵀ
    stream.template add_product<kKept == Axis::kKeys ? Terms::kTransposed : Terms::kUsual>(weights,
                                                                                           0);
    stream.add_product(gradients, 1);  // dP = dO Vᵀ
    differentiate<Element>(weights, gradients, params, route.tile_of(step), step.partial,
                           route.visibility_of(step));
    if (makes_dv) gradients = weights;
    stream.accumulate(sums, gradients);  // dQ += dS K, dK += dS Q or dV += P dO
  }

  const float factor = makes_dv ? modifiers.dropout_rescale : modifiers.scale;
  sums *= PerRow{factor, factor};
  Workspace<Element>::of_block().store(sums, params.gradient,
                                       params.gradient.row(route.result_place()), slab);
}

/// A kept tile of queries that meets a single tile of keys.
struct OneStep : TileRoute<Axis::kQueries> {
  Step only;

  ATTNKIT_DEVICE Step start() const { return only; }
  ATTNKIT_DEVICE Step after(Step) const { return {}; }
};

template <class Element>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    bias_kernel(const __grid_constant__ BackwardParams params, BiasSums<kTileRows> plan,
                ScoreArray to) {
  const Workload& workload = params.workload;
  const BiasTile own = plan.tile(blockIdx.x);
  Scores sums{};
  plan.for_each_term(
      own, workload.sequences, workload.mask.program.band,
      [&](const Sequence& sequence, int head, int query, int key, bool partial) {
        const Work work{sequence, head, query};
        OneStep route{{workload, work}, {{key, partial || workload.mask.exists()}, head}};
        ChunkStream<Element, OneStep> stream(params.operands, route, {});
        Scores weights{}, gradients{};
        stream.add_product(weights, 0);    // S = Q Kᵀ
        stream.add_product(gradients, 1);  // dP = dO Vᵀ
        differentiate<Element, /*kOfLogits=*/true>(weights, gradients, params,
                                                   route.tile_of(route.only), route.only.partial,
                                                   route.visibility_of(route.only));
        sums.for_each([&](float& sum, int half, int column) { sum += gradients.at(half, column); });
      });
  store_bias_sums<Element>(sums, to, plan, own, warp_row());
}

void make_bias_gradient(const TensorView& d_bias, const Operands& operands,
                        const AttentionProblem& problem, BackwardParams& params, Queue& queue) {
  if (problem.k_len() == 0) return fill(d_bias, 0.0F, queue);
  const auto plan = BiasSums<kTileRows>::of(
      problem, d_bias, 4 * kBlocksPerMultiprocessor * queue.info().multiprocessors);
  const TensorView sums = place_bias_sums(problem, d_bias, plan.shape(), queue);
  params.operands = operands;
  with_element(problem.q.dtype, [&]<class Element>(Element) {
    queue.launch(bias_kernel<Element>, grid_of(plan.tiles()), params, plan, ScoreArray::of(sums));
  });
  deliver(d_bias, sums, queue);
}

template <Axis kKept>
void make_gradient(const TensorView& gradient, const Operands& operands,
                   const AttentionProblem& problem, BackwardParams& params, Queue& queue) {
  params.operands = operands;
  params.gradient = Matrix::of(gradient);
  params.tiles = KeptTiles::of(problem, kKept);
  with_element(gradient.dtype, [&]<class Element>(Element) {
    for (int first = 0; first < params.gradient.columns; first += kBackwardSlab<Element>) {
      queue.launch(backward_kernel<Element, kKept>, grid_of(params.tiles.count()), params,
                   slab_at<kBackwardSlab<Element>>(first, params.gradient));
    }
  });
}

}  // namespace

void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue) {
  const SequenceTable sequences = prepare_sequences(
      problem, {{arrays.dq}, {arrays.dk, Axis::kKeys}, {arrays.dv, Axis::kKeys}}, queue);

  BackwardParams params{};
  params.statistics = allocate_statistics(problem, kTileRows, /*logits=*/true, queue);
  params.workload = make_workload(problem, sequences, {.keeps_keys = true}, queue);
  compute_statistics(params.statistics, params.workload, arrays, {}, queue);

  const Matrix q = Matrix::of(problem.q), k = Matrix::of(problem.k), v = Matrix::of(problem.v);
  const Matrix d_out = Matrix::of(arrays.d_out);
  if (arrays.d_bias)
    make_bias_gradient(*arrays.d_bias, {{q, d_out}, {k, v}}, problem, params, queue);
  make_gradient<Axis::kQueries>(arrays.dq, {{q, d_out}, {k, v, k}}, problem, params, queue);
  make_gradient<Axis::kKeys>(arrays.dk, {{k, v}, {q, d_out, q}}, problem, params, queue);
  make_gradient<Axis::kKeys>(arrays.dv, {{k}, {q, {}, d_out}}, problem, params, queue);
  finish_gradients(problem, arrays, arrays, params.statistics, queue);
}

}  // namespace attnkit::gpu::general
