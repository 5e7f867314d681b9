// The forward over selected keys, and the backward's first kernel. That makes dq, and saves P and
// dS for the scatter, as the sum over 128 heads does not fit one block beside the keys.
#pragma once

#include "cuda/gather/epilogue.cuh"
#include "cuda/sm90/gather/kernels.h"
#include "cuda/sm90/gather/list_source.cuh"
#include "cuda/sm90/wide/forward_loop.cuh"
#include "cuda/sm90/wide/gradient_loop.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, Dims kDims>
struct GatherForward {
  using Source = ListSource<Element, kDims, false>;
  using Loop = WideLoop<Element, kDims, !Source::kFences>;

  static constexpr WideRegisters kRegisters =
      key_dim(kDims) > 256 ? WideRegisters{} : WideRegisters{104, 200, 200};

  template <int kGroup>
  ATTNKIT_DEVICE static void consume(const ListParams& params, typename Loop::Stages& stages,
                                     Source& source, int warp) {
    if constexpr (kGroup == 1) return Loop::follow(stages, Source::kCluster);
    typename Loop::Leader leader(stages, Source::kCluster, params.stored == Stored::kLikeQueries);
    RingReader steps(source.queue.ring);
    source.queue.take([&](const ListWork& work) {
      const float scale = params.modifiers.scale * params.k_scale[work.kv_head];
      OnlineSoftmax softmax(max_of<float>(scale, kSmallestUnit));  // keeps a NaN
      const auto absorb = [&](typename Loop::Scores& scores, const auto& step) {
        Source::hide(scores, step);
        return softmax.absorb_quickly(scores);
      };
      leader.attend(
          true, [&] { return source.next(params.lists, steps); }, absorb,
          [&] {
            return conclude_work<Element>(
                params, work, softmax, warp * kRowsPerWarp + thread_row(),
                [&](int row) { return work_row(params.lists, work, row); });
          },
          Maybe<Source::kHasScaledRows, ScaledRows>{params.stored == Stored::kScaledRows});
    });
    leader.close();
  }
};

template <class Element, Dims kDims>
struct GatherGradient {
  using Loop = GradientLoop<Element, kDims, true>;
  using Source = ListSource<Element, kDims, true>;

  static constexpr WideRegisters kRegisters = Loop::kRegisters;

  template <int kGroup>
  ATTNKIT_DEVICE static void consume(const ListParams& params, typename Loop::Stages& stages,
                                     Source& source, int warp) {
    const float scale = params.modifiers.scale;
    const int row = warp * kRowsPerWarp + thread_row();
    typename Loop::template Consumer<kGroup> consumer(stages, warp, Source::kCluster);
    RingReader steps(source.queue.ring);
    source.queue.take([&](const ListWork& work) {
      StatisticsByRow statistics;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const WorkRow own = work_row(params.lists, work, row + 8 * half);
        if (kGroup == 1 || !own.exists()) continue;
        const auto [lse, delta, max] = params.statistics_of(work.sequence, own.token(), own.head());
        statistics.row_lse.of[half] = lse;
        statistics.row_delta.of[half] = delta;
        statistics.row_max.of[half] = max;
      }
      const auto reveal = [&](typename Loop::Scores& scores, const auto& step) {
        Source::hide(scores, step);
        lower_huge_rows(scores, statistics);
        return statistics;
      };
      const int list_row = work.first_row + row;
      const auto done = [&](const RegisterOperand<Element, kKeysPerStep>& scores,
                            const auto& step) {
        if (step.saved >= 0) save(params.saved, 2 * step.saved + 1 - kGroup, list_row, scores);
      };
      consumer.run(
          true, scale, [&] { return source.next(params.lists, steps); }, reveal, done,
          [&] {
            const auto row_at = [&](int at) {
              return work_row(params.lists, work, at).in<Element>(params.out);
            };
            return OutputRows<Element>{
                {scale, scale}, {row_at(row), row_at(row + 8)}, params.out.columns, true};
          });
    });
  }

  /// As a swizzled tile whose columns are permuted: each thread's 8 of 32 columns lie side by side.
  ATTNKIT_DEVICE static void save(const SavedSteps& saved, int tile, int row,
                                  const RegisterOperand<Element, kKeysPerStep>& scores) {
    if (row >= saved.rows) return;
    char* first =
        static_cast<char*>(saved.scores) + std::int64_t{tile} * saved.rows * kPanelRowBytes;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int half = at % 2, column = at / 2 * 32;
      const std::uint32_t* pairs = &scores.pairs[column / 4 + half];
      const int offset =
          SwizzledLayout<kWideRows>::offset(row + 8 * half, column + 4 * thread_column());
      __stcs(reinterpret_cast<uint4*>(first + offset), {pairs[0], pairs[2], pairs[4], pairs[6]});
    }
  }
};

template <DType kDType, Dims kDims>
void launch_gather_attention(bool backward, const ListParams& params, Queue& queue) {
  using Element = ElementOf<kDType>;
  backward ? launch_wide<GatherGradient<Element, kDims>>(params, params.lists.works(), queue)
           : launch_wide<GatherForward<Element, kDims>>(params, params.lists.works(), queue);
}

}  // namespace attnkit::gpu::sm90
