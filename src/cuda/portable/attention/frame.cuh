// What both kernels have in common: a block for each kept tile, in the order of the schedule.
#pragma once

#include "cuda/portable/attention/kernels.h"
#include "cuda/portable/tile/products.cuh"
#include "cuda/portable/tile/thread_block.cuh"
#include "cuda/runtime/element_types.cuh"
#include "cuda/schedule/tile_walk.cuh"
#include "cuda/softmax/score_tile.cuh"

namespace attnkit::gpu::portable {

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
  const Schedule& schedule = params.workload.schedule;
  if (blockIdx.x >= params.workload.works()) return;
  auto& shared = shared_memory<typename Kernel::Shared>();
  // The main loop seldom reads the work, and has no registers to spare for it.
  if (threadIdx.x == 0)
    shared.work = schedule.work(params.workload.sequences, Kernel::claim(params));
  __syncthreads();
  Kernel::run(params, shared, shared.work);
}

template <class Kernel>
void launch_tiles(const AttentionProblem& problem, typename Kernel::Params& params,
                  const Tiling& tiling, Queue& queue) {
  schedule_workload(params.workload, problem, tiling, queue);
  const Schedule& schedule = params.workload.schedule;
  queue.launch(tile_kernel<Kernel>,
               {std::int64_t{schedule.lines} * schedule.tiles_per_line, Kernel::kThreads,
                shared_bytes<typename Kernel::Shared>()},
               params);
}

/// Calls `use.operator()<Element, kDim, kFeatures>()` for the problem's dtype, padded head dim and
/// `variant`.
template <class Use>
void with_variant(const AttentionProblem& problem, Features variant, Use use) {
  using enum Features;
  with_element(problem.q.dtype, [&]<class Element>(Element) {
    with_constant<64, 128, kWidestDim>(padded_dim(problem), [&](auto dim) {
      constexpr int kDim = decltype(dim)::value;
      const auto use_with = [&](auto features) {
        use.template operator()<Element, kDim, decltype(features)::value>();
      };
      if constexpr (kIsFloat<Element>) {
        with_constant<kPlain, kMasked>(variant, use_with);
      } else {
        with_constant<kPlain, kMasked, (kDim < kWidestDim ? kDropout : kGeneral), kGeneral>(
            variant, use_with);
      }
    });
  });
}

}  // namespace attnkit::gpu::portable
