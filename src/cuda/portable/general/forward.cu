// The forward pass: a block for each tile of queries, and a launch for each slab of the output.
#include "cuda/portable/general/attend.cuh"
#include "cuda/portable/general/attention.h"
#include "cuda/portable/general/route.cuh"
#include "cuda/softmax/modifiers.cuh"

namespace attnkit::gpu::general {
namespace {

struct Params : ForwardParams {
  Operands operands;
  Matrix out;
  KeptTiles tiles;
};

template <class Element>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    forward_kernel(const __grid_constant__ Params params, Range slab) {
  const Work work = params.tiles.work(params.workload.sequences, blockIdx.x);
  if (work.first >= work.sequence.q_len || !params.workload.is_wanted()) return;

  TileRoute<Axis::kQueries> route(params.workload, work);
  OnlineSoftmax softmax(1.0F);
  auto out = attend<Element>(params.operands, route, slab, [&](Scores& scores, auto step) {
    const ScoreTile<Axis::kQueries> tile = route.tile_of(step);
    const HeadModifiers<Element, Features::kGeneral> modifiers(params.workload.modifiers,
                                                               tile.sequence, tile.head);
    modifiers.apply(scores, tile);
    if (step.partial) route.visibility_of(step).apply(scores);
    const PerRow rescale = softmax.absorb<std::is_same_v<Element, float>>(scores);
    modifiers.drop(scores, tile);
    return rescale;
  });

  forward_epilogue<Features::kGeneral>(out, softmax, params, work, work.first + warp_row(), [&] {
    Workspace<Element>::of_block().store(out, params.out, params.out.row(route.result_place()),
                                         slab);
  });
}

}  // namespace

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  const Params params{ForwardParams::of(problem, arrays, arrays.out, {}, queue),
                      {.kept = {Matrix::of(problem.q)},
                       .passing = {Matrix::of(problem.k), {}, Matrix::of(problem.v)}},
                      Matrix::of(arrays.out),
                      KeptTiles::of(problem, Axis::kQueries)};
  if (problem.sequences() == 0) return;
  with_element(problem.q.dtype, [&]<class Element>(Element) {
    for (int first = 0; first < problem.v_dim(); first += kForwardSlab<Element>) {
      queue.launch(forward_kernel<Element>, grid_of(params.tiles.count()), params,
                   slab_at<kForwardSlab<Element>>(first, params.out));
    }
  });
}

}  // namespace attnkit::gpu::general
