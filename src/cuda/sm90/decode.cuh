// Attention for few queries, at the speed of memory. One warpgroup gathers the cache and one
// computes, with all the query heads of a group as rows of the same product.
#pragma once

#include "cuda/common/decode_share.cuh"
#include "cuda/common/modifiers.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/sm90/cache_loader.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/roles.cuh"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {

template <class Element, int kDim, bool kFp8>
struct Decode {
  static constexpr DecodeTuning kTuning = decode_tuning(kDim, kFp8);
  static constexpr int kThreads = 2 * kThreadsPerGroup;

  using Tile = SharedTile<Element, kDecodeKeys, kDim>;
  using StoredTile = std::conditional_t<kFp8, ByteTile<kDecodeKeys, kDim>, Tile>;
  using Stored = std::conditional_t<kFp8, std::uint8_t, Element>;
  using Scores = Accumulator<kDecodeKeys>;

  struct Shared {
    SharedTile<Element, kUnitRows, kDim> q;
    StoredTile k[kTuning.stages], v[kTuning.stages];
    Maybe<kFp8, Tile> wide_k;
    Maybe<kFp8, SharedTile<__half, kDecodeKeys, kDim>> wide_v;  // fp16 is the cheapest to make
    Ring<kTuning.stages> ring;
    ShareFinder<kThreads> finder;
  };

  ATTNKIT_DEVICE static void load(const DecodeParams& params, Shared& shared,
                                  const DecodeSchedule::Share& share, int warp) {
    RingWriter stages(shared.ring);
    params.schedule.for_each_segment(blockIdx.x, share, [&](const Segment& segment) {
      for (int tile = segment.tiles.begin; tile < segment.tiles.end; ++tile) {
        const CacheLoader<Stored, kDim> loader(params, segment, tile, warp);
        const int stage = stages.acquire();
        loader.start(shared.k[stage], shared.v[stage]);
        stages.publish_when_copied();
      }
    });
    await_chunks();
  }

  ATTNKIT_DEVICE static void compute(const DecodeParams& params, Shared& shared,
                                     const DecodeSchedule::Share& share, int warp) {
    const DecodeSchedule& schedule = params.schedule;
    const int thread = threadIdx.x % kThreadsPerGroup;
    RingReader stages(shared.ring);
    if (thread == 0 && schedule.fixed_parts == 0) params.partials.records[blockIdx.x].count = 0;

    schedule.for_each_segment(blockIdx.x, share, [&](const Segment& segment) {
      const Unit& unit = segment.parts.unit;
      const int record = schedule.record_of(segment, blockIdx.x);
      if (thread == 0 && record >= 0) params.partials.records[record] = segment.parts;
      start_queries(shared, params, unit, thread);

      const ThreadRows rows(params, unit, warp * kRowsPerWarp + thread_row());
      OnlineSoftmax softmax(1.0F);
      Accumulator<kDim> out{};
      const auto absorb = [&]<class Value>(int tile, const Tile& k,
                                           const SharedTile<Value, kDecodeKeys, kDim>& v) {
        Scores scores;
        multiply(scores, shared.q.rows(), k.rows());
        await<0>(scores);
        rows.to_logits(scores, params, unit.sequence, tile * kDecodeKeys);
        out *= softmax.absorb(scores);
        auto weights = narrow<Value>(scores);
        multiply_add(out, weights, v.columns());
        await<0>(out);
      };

      // The queries have landed, for every warp.
      await_chunks();
      meet_at(0, kThreadsPerGroup);
      for (int tile = segment.tiles.begin; tile < segment.tiles.end; ++tile) {
        const int stage = stages.acquire();
        if constexpr (kFp8) {
          widen(shared, stage, thread);
          stages.release();
          absorb(tile, shared.wide_k, shared.wide_v);
        } else {
          // No proxy fence: cp.async has written the stage by the time its barrier passes, and a
          // fence would wait for all the later copies too.
          absorb(tile, shared.k[stage], shared.v[stage]);
          stages.release();
        }
      }
      finish(out, softmax, params, segment, rows);
    });
  }

  /// What a thread knows about its two rows.
  struct ThreadRows {
    int first;
    DecodeParams::Query queries[2];
    PerRow slopes{};
    float scale;

    ATTNKIT_DEVICE ThreadRows(const DecodeParams& params, const Unit& unit, int first_row)
        : first(first_row),
          queries{params.query_of(unit, first), params.query_of(unit, first + 8)},
          scale(params.modifiers.scale * params.k_scale[unit.kv_head]) {
      const ScoreArray& alibi = params.modifiers.alibi_slopes;
      if (alibi.data == nullptr) return;
      slopes = {alibi.value(unit.sequence.index, queries[0].head),
                alibi.value(unit.sequence.index, queries[1].head)};
    }

    ATTNKIT_DEVICE void to_logits(Scores& scores, const DecodeParams& params,
                                  const Sequence& sequence, int first_key) const {
      Scores unused_slopes;
      scale_and_cap(scores, unused_slopes, scale, params.modifiers.softcap);
      if (params.modifiers.alibi_slopes.data != nullptr) {
        const auto lead = [&](int half) {
          return static_cast<float>(sequence.position(queries[half].token) - first_key -
                                    thread_column());
        };
        subtract_distances(scores, slopes, {lead(0), lead(1)});
      }

      // The four lanes of a row each work out one of the two words of one of the two rows.
      const int own_half = lane_index() % 2, own_word = lane_index() / 2 % 2;
      const auto [token, head] = own_half == 0 ? queries[0] : queries[1];
      const std::uint32_t own = token < sequence.q_len ? params.mask.bits(sequence, head, token,
                                                                          first_key / 32 + own_word)
                                                       : ~0U;
      if (__all_sync(kAllLanes, own == ~0U)) return;
      Visibility<kDecodeKeys> visible;
#pragma unroll
      for (int lane = 0; lane < kLanesPerRow; ++lane) {
        visible.words[lane % 2][lane / 2] =
            __shfl_sync(kAllLanes, own, lane, kLanesPerRow) >> thread_column();
      }
      visible.apply(scores);
    }
  };

  ATTNKIT_DEVICE static void start_queries(Shared& shared, const DecodeParams& params,
                                           const Unit& unit, int thread) {
    const int row = thread / 2;
    const auto [token, head] = params.query_of(unit, row);
    const auto* source = params.q.at<Element>(unit.sequence, Axis::kQueries, token, head);
    meet_at(0, kThreadsPerGroup);  // no warp is still reading the last ones
#pragma unroll
    for (int first = 0; first < kDim; first += 16) {
      const int column = first + thread % 2 * 8;
      copy_chunk(shared_address(&shared.q.chunk(row, column)), source, column, l2_policy(true));
    }
  }

  /// The fence also waits for the copies in flight, so there is just one, and the stage is
  /// released only after it.
  ATTNKIT_DEVICE static void widen(Shared& shared, int stage, int thread) {
    using Share = typename StoredTile::Share;
    const Share k(shared.k[stage], thread);
    meet_at(0, kThreadsPerGroup);  // no warp is still reading the last wide tiles
    k.widen(shared.wide_k);
    Share(shared.v[stage], thread).widen(shared.wide_v);
    fence_for_async_readers();
    meet_at(0, kThreadsPerGroup);
  }

  ATTNKIT_DEVICE static void finish(Accumulator<kDim>& out, const OnlineSoftmax& softmax,
                                    const DecodeParams& params, const Segment& segment,
                                    const ThreadRows& rows) {
    const Unit& unit = segment.parts.unit;
    PerRow sinks{-kInfinity, -kInfinity};
    if (params.sinks.data != nullptr && segment.part == 0) {
      sinks = {params.sinks[rows.queries[0].head], params.sinks[rows.queries[1].head]};
    }
    auto [normaliser, lse] = softmax.finish(sinks);
    const float v_scale = segment.faulty ? nanf("") : params.v_scale[unit.kv_head];
    if (segment.faulty) lse = {v_scale, v_scale};
    out *= PerRow{normaliser.of[0] * v_scale, normaliser.of[1] * v_scale};

    const bool whole = segment.parts.count == 1;
    const PartialResults& partials = params.partials;
    if (whole) {
      store_rows(narrow<Element>(out), [&](int half) {
        const auto [token, head] = rows.queries[half];
        return params.out.at<Element>(unit.sequence, Axis::kQueries, token, head);
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [token, head] = rows.queries[half];
      if (token >= unit.sequence.q_len) continue;
      float* lse_target = params.lse.at<float>(unit.sequence, Axis::kQueries, token, head);
      if (!whole) {
        const std::int64_t at =
            std::int64_t{segment.parts.slot(segment.part)} * partials.rows + rows.first + 8 * half;
        auto* pairs = reinterpret_cast<float2*>(partials.out + at * kDim + thread_column());
#pragma unroll
        for (int column = 0; column < kDim; column += 8) {
          pairs[column / 2] = {out.at(half, column), out.at(half, column + 1)};
        }
        lse_target = partials.lse + at;
      }
      if (thread_column() == 0 && lse_target != nullptr) *lse_target = lse.of[half];
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kTuning.blocks_per_multiprocessor)
    decode_kernel(const __grid_constant__ DecodeParams params) {
  constexpr bool kSharesRegisters = Kernel::kTuning.blocks_per_multiprocessor == 2;
  auto& shared = shared_memory<typename Kernel::Shared>();
  if (threadIdx.x == 0) shared.ring.init(kThreadsPerGroup, kWarpsPerGroup);
  let_next_kernel_start();
  const DecodeSchedule::Share& share = shared.finder.find(params.schedule);

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpsPerGroup) {
    if constexpr (kSharesRegisters) give_registers<72>();
    Kernel::load(params, shared, share, warp);
  } else {
    if constexpr (kSharesRegisters) take_registers<184>();
    Kernel::compute(params, shared, share, warp - kWarpsPerGroup);
  }
}

template <DType kDType, int kDim>
void launch_decode(bool fp8, const DecodeParams& params, Queue& queue) {
  const auto launch = [&]<class Kernel>(Kernel) {
    constexpr int kBytes = sizeof(typename Kernel::Shared);
    static_assert((kBytes + 1024) * Kernel::kTuning.blocks_per_multiprocessor <= 228 * 1024);
    queue.launch(decode_kernel<Kernel>, {params.schedule.blocks(), Kernel::kThreads, kBytes},
                 params);
  };
  fp8 ? launch(Decode<ElementOf<kDType>, kDim, true>{})
      : launch(Decode<ElementOf<kDType>, kDim, false>{});
}

}  // namespace attnkit::gpu::sm90
