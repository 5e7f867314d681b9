// The backward over contiguous keys, at head dims above 256. Registers hold one gradient of 64
// rows, so each of the three has a pass of its own.
#pragma once

#include "cuda/sm90/wide/forward_loop.cuh"
#include "cuda/sm90/wide/gradient_loop.cuh"
#include "cuda/sm90/wide/tile_source.cuh"

namespace attnkit::gpu::sm90 {

/// dQ or dK.
template <class Element, Dims kDims, Features kFeatures, Axis kKept>
struct WideGradient {
  using Loop = GradientLoop<Element, kDims, false>;
  using Source = TileSource<Element, kKept, kFeatures>;

  static constexpr WideRegisters kRegisters = Loop::kRegisters;

  template <int kGroup>
  ATTNKIT_DEVICE static void consume(const WideParams& params, typename Loop::Stages& stages,
                                     Source& source, int warp) {
    const float scale = params.workload.modifiers.scale;
    typename Loop::template Consumer<kGroup> consumer(stages, warp, Source::kCluster);
    typename Source::Reader steps(source);
    source.queue.take([&](const Work& work) {
      StatisticsByRow by_row;
      if (const int row = Source::first_row(work, warp);
          kKept == Axis::kQueries && kGroup == 0 && row < work.sequence.q_len) {
        const StatisticsTable& table = params.statistics;
        by_row = {table.tile<kWideRows>(table.index_of(work.sequence, work.head, row)),
                  warp * kRowsPerWarp};
      }
      const auto reveal = [&](typename Loop::Scores& scores, const auto& step) {
        Source::hide(scores, params.workload, work, step, warp);
        const auto statistics = [&] {
          if constexpr (kKept == Axis::kQueries) {
            return by_row;
          } else {
            return steps.statistics();
          }
        }();
        lower_huge_rows(scores, statistics);
        return statistics;
      };
      int left = uniform(work.steps);
      consumer.run(
          left > 0, scale, [&] { return steps.next(left); }, reveal,
          [&](const auto&, const auto&) { steps.release(); },
          [&] {
            return Source::output(params, work, warp, {scale, scale});
          });
    });
  }
};

/// dV = Pᵀ dO is a forward with the keys in the place of the queries, and a known lse.
template <class Element, Dims kDims, Features kFeatures>
struct WideValueGradient {
  using Loop = WideLoop<Element, kDims, false>;
  using Source = TileSource<Element, Axis::kKeys, kFeatures>;

  static constexpr WideRegisters kRegisters{};

  template <int kGroup>
  ATTNKIT_DEVICE static void consume(const WideParams& params, typename Loop::Stages& stages,
                                     Source& source, int warp) {
    if constexpr (kGroup == 1) return Loop::follow(stages, Source::kCluster);
    constexpr PerRow kOnes{1.0F, 1.0F};
    typename Loop::Leader leader(stages, Source::kCluster);
    typename Source::Reader steps(source);
    source.queue.take([&](const Work& work) {
      const auto absorb = [&](typename Loop::Scores& scores, const auto& step) {
        const auto statistics = steps.statistics();
        Source::hide(scores, params.workload, work, step, warp);
        lower_huge_rows(scores, statistics);
        to_weights(scores, params.workload.modifiers.scale, statistics);
        steps.release();
        return kOnes;
      };
      int left = uniform(work.steps);
      leader.attend(
          left > 0, [&] { return steps.next(left); }, absorb,
          [&] { return Source::output(params, work, warp, kOnes); });
    });
    leader.close();
  }
};

template <DType kDType, Dims kDims, Features kFeatures>
void launch_wide_backward(Pass pass, const WideParams& params, Queue& queue) {
  using Element = ElementOf<kDType>;
  if (pass == Pass::kQueries) {
    launch_on_tiles<WideGradient<Element, kDims, kFeatures, Axis::kQueries>>(params, queue);
  } else if (pass == Pass::kKeys) {
    launch_on_tiles<WideGradient<Element, kDims, kFeatures, Axis::kKeys>>(params, queue);
  } else {
    launch_on_tiles<WideValueGradient<Element, kDims, kFeatures>>(params, queue);
  }
}

}  // namespace attnkit::gpu::sm90
