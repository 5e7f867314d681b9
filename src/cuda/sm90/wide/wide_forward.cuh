// The forward over contiguous keys, at head dims above 256.
#pragma once

#include "cuda/sm90/wide/forward_loop.cuh"
#include "cuda/sm90/wide/tile_source.cuh"
#include "cuda/softmax/epilogue.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, Dims kDims, Features kFeatures>
struct WideForward {
  using Loop = WideLoop<Element, kDims, false>;
  using Source = TileSource<Element, Axis::kQueries, kFeatures>;

  static constexpr WideRegisters kRegisters{};

  template <int kGroup>
  ATTNKIT_DEVICE static void consume(const WideParams& params, typename Loop::Stages& stages,
                                     Source& source, int warp) {
    if constexpr (kGroup == 1) return Loop::follow(stages, Source::kCluster);
    typename Loop::Leader leader(stages, Source::kCluster);
    typename Source::Reader steps(source);
    source.queue.take([&](const Work& work) {
      OnlineSoftmax softmax(params.workload.modifiers.scale);
      int left = uniform(work.steps);
      const auto next = [&] {
        const auto step = steps.next(left);
        steps.release();
        return step;
      };
      const auto absorb = [&](typename Loop::Scores& scores, const auto& step) {
        Source::hide(scores, params.workload, work, step, warp);
        return softmax.absorb_quickly(scores);
      };
      leader.attend(left > 0, next, absorb, [&] {
        const float sink = params.sinks.data != nullptr ? params.sinks[work.head] : -kInfinity;
        const OnlineSoftmax::Result result = softmax.finish({sink, sink});
        if (const int half = lane_index() % kLanesPerRow; params.has_row_results && half < 2) {
          store_row_results(params.results, params.terms, result, half, work.sequence,
                            Source::first_row(work, warp) + thread_row() + 8 * half, work.head);
        }
        return Source::output(params, work, warp, result.normaliser);
      });
    });
    leader.close();
  }
};

template <DType kDType, Dims kDims, Features kFeatures>
void launch_wide_forward(const WideParams& params, Queue& queue) {
  launch_on_tiles<WideForward<ElementOf<kDType>, kDims, kFeatures>>(params, queue);
}

}  // namespace attnkit::gpu::sm90
