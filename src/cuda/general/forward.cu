// The forward pass: a block for each tile of queries, and a launch for each slab of the output.
#include "cuda/general/attend.cuh"
#include "cuda/general/attention.h"
#include "cuda/general/route.cuh"
#include "cuda/ops/packing.h"
#include "cuda/softmax/modifiers.cuh"

namespace attnkit::gpu::general {
namespace {

struct ForwardParams {
  Operands operands;
  Matrix out;
  LseRows lse;
  HeadValues sinks;
  KeptTiles tiles;
  Workload workload;
};

template <class Element>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    forward_kernel(const __grid_constant__ ForwardParams params, Range slab) {
  const ScoreModifiers& modifiers = params.workload.modifiers;
  const Work work = params.tiles.work(params.workload.sequences, blockIdx.x);
  if (work.first >= work.sequence.q_len || !params.workload.is_wanted()) return;

  TileRoute<Axis::kQueries> route(params.workload, work);
  OnlineSoftmax softmax(1.0F);
  auto out = attend<Element>(params.operands, route, slab, [&](Scores& scores, auto step) {
    const ScoreTile<Axis::kQueries> tile = route.tile_of(step);
    Scores unused_slopes;
    modify<Element>(scores, unused_slopes, tile, modifiers);
    if (step.partial) route.visibility_of(step).apply(scores);
    const PerRow rescale = softmax.absorb<std::is_same_v<Element, float>>(scores);
    for_each_dropout_factor<kTileRows>(
        tile, modifiers, [&](int half, int column, float by) { scores.at(half, column) *= by; });
    return rescale;
  });

  const float sink = params.sinks.data != nullptr ? params.sinks[work.head] : -kInfinity;
  const auto result = softmax.finish({sink, sink});
  out *= result.normaliser;
  Workspace<Element>::of_block().store(out, params.out, params.out.row(route.result_place()), slab);
  if (slab.begin == 0) store_lse(result, params.lse, work, work.first + warp_row());
}

}  // namespace

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  if (arrays.out.elements() == 0) return;
  const SequenceTable sequences =
      prepare_sequences(problem, {{arrays.out}, {arrays.lse, Axis::kQueries, -kInfinity}}, queue);
  if (sequences.count == 0) return;
  const ForwardParams params{
      .operands = {.kept = {Matrix::of(problem.q)},
                   .passing = {Matrix::of(problem.k), {}, Matrix::of(problem.v)}},
      .out = Matrix::of(arrays.out),
      .lse = LseRows::of(arrays),
      .sinks = HeadValues::of(problem.sinks),
      .tiles = KeptTiles::of(problem, Axis::kQueries),
      .workload = make_workload(problem, sequences, {}, queue, arrays.only_if)};
  with_element(problem.q.dtype, [&]<class Element>(Element) {
    for (int first = 0; first < problem.v_dim(); first += kForwardSlab<Element>) {
      queue.launch(forward_kernel<Element>, grid_of(params.tiles.count()), params,
                   slab_at<kForwardSlab<Element>>(first, params.out));
    }
  });
}

}  // namespace attnkit::gpu::general
