// What both kernels have in common: a block for each kept tile, in the order of the schedule.
#pragma once

#include "cuda/runtime/element_types.cuh"
#include "cuda/schedule/tile_walk.cuh"
#include "cuda/sm80/kernels.h"
#include "cuda/sm80/products.cuh"
#include "cuda/softmax/score_tile.cuh"

namespace attnkit::gpu::sm80 {

/// Sets the scores that the mask hides to -inf.
template <Features kFeatures, Axis kAxis, int kRows, int kColumns>
ATTNKIT_DEVICE void hide(Sums<kRows, kColumns>& scores, const Workload& workload,
                         ScoreTile<kAxis> tile) {
  scores.for_each_part([&](Accumulator<kColumns>& part, int) {
    visibility_of<kColumns, kFeatures>(workload, tile).apply(part);
    tile.first_row += kRowsPerWarp;
  });
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kTiling.blocks_per_multiprocessor)
    tile_kernel(const __grid_constant__ typename Kernel::Params params) {
  extern __shared__ __align__(128) char memory[];
  const Schedule& schedule = params.workload.schedule;
  if (blockIdx.x >= params.workload.works()) return;
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  // The main loop seldom reads the work, and has no registers to spare for it.
  if (threadIdx.x == 0) shared.work = schedule.work(params.workload.sequences, blockIdx.x);
  __syncthreads();
  Kernel::run(params, shared, shared.work);
}

template <class Kernel>
void launch_tiles(const AttentionProblem& problem, typename Kernel::Params& params, Queue& queue) {
  static_assert(sizeof(typename Kernel::Shared) <= kMostSharedBytes);
  schedule_workload(params.workload, problem, Kernel::kTiling, queue);
  const Schedule& schedule = params.workload.schedule;
  queue.launch(tile_kernel<Kernel>,
               {std::int64_t{schedule.lines} * schedule.tiles_per_line, Kernel::kThreads,
                sizeof(typename Kernel::Shared)},
               params);
}

/// Calls `use.operator()<Element, kDim, kFeatures>()` for the problem's dtype, padded head dim and
/// kind of mask.
template <class Use>
void with_variant(const AttentionProblem& problem, Use use) {
  const Features features = problem.mask.empty() ? Features::kPlain : Features::kMasked;
  with_element(problem.q.dtype, [&]<class Element>(Element) {
    with_constant<64, 128, kWidestDim>(padded_dim(problem), [&](auto dim) {
      with_constant<Features::kPlain, Features::kMasked>(features, [&](auto level) {
        use.template operator()<Element, decltype(dim)::value, decltype(level)::value>();
      });
    });
  });
}

}  // namespace attnkit::gpu::sm80
