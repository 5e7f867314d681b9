// Decoding from a latent cache, whose one tile is both the keys and, in its first columns, the
// values. The output outgrows one warpgroup's registers, so the leader makes the scores and the
// left half, and hands its weights to a follower that makes the right half.
#pragma once

#include "cuda/common/decode_rows.cuh"
#include "cuda/common/decode_share.cuh"
#include "cuda/common/lazy_softmax.cuh"
#include "cuda/sm90/chunk_copy.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/roles.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {

/// Carries segments from the warps that load to those that compute, which then need no registers
/// for the schedule.
class SegmentQueue {
 public:
  ATTNKIT_DEVICE void init(int consumer_warps) { ring_.init(1, consumer_warps); }

  /// Calls `load(segment)` for each of the block's segments. The first warp announces them.
  template <class Load>
  ATTNKIT_DEVICE void deal(const DecodeParams& params, const DecodeSchedule::Share& share, int warp,
                           Load load) {
    RingWriter slots(ring_);
    const auto announce = [&](const Segment& segment) {
      if (warp == 0) slots.fill(0, [&](int stage, Barrier&) { segments_[stage] = segment; });
    };
    for_each_own_segment(params, share, threadIdx.x == 0, [&](const Segment& segment) {
      announce(segment);
      load(segment);
    });
    announce({.part = -1});
  }

  template <class Compute>
  ATTNKIT_DEVICE void take(Compute compute) {
    for (RingReader slots(ring_);; slots.release()) {
      const Segment& segment = segments_[slots.acquire()];
      if (uniform(segment.part) < 0) return;
      compute(segment, Range{uniform(segment.tiles.begin), uniform(segment.tiles.end)});
    }
  }

 private:
  Ring<2> ring_;
  Segment segments_[2];
};

template <class Element>
struct LatentDecode {
  static constexpr int kThreads = 3 * kThreadsPerGroup;
  static constexpr int kHalfRank = kLatentRank / 2;
  static constexpr int kStages = 2;  // with the queries, all that shared memory holds

  using Tile = SharedTile<Element, kDecodeKeys, kLatentWidth>;
  using Share = DecodeSchedule::Share;

  struct Shared {
    SharedTile<Element, kUnitRows, kLatentWidth> q;
    Tile cache[kStages];
    SharedTile<Element, kUnitRows, kDecodeKeys> weights;
    // With each tile's weights go their rescales; after the last tile, the normalisers.
    PerRow factors[kThreadsPerGroup / kLanesPerRow];
    int4 missed_a_page[kStages];  // one flag from each loading warp
    Ring<kStages> ring;
    Ring<1> queries, handover;
    SegmentQueue segments;
    ShareFinder<kThreads> finder;
  };

  /// Each thread copies some panels of one run of keys. A run never crosses a page.
  ATTNKIT_DEVICE static void load(const LatentDecodeParams& params, Shared& shared,
                                  const Share& share, int warp) {
    const DecodeSchedule& schedule = params.decode.schedule;
    const CacheIndex& cache = schedule.cache;
    const int runs = kDecodeKeys / params.run_length, row = threadIdx.x % runs * params.run_length;
    const std::uint64_t policy =
        l2_policy(schedule.kv_heads > 1 || share.quota * sizeof(Tile) > kMostBytesEvictedFirst);
    RingWriter stages(shared.ring);
    RingWriter queries(shared.queries);

    shared.segments.deal(params.decode, share, warp, [&](const Segment& segment) {
      for (int tile = segment.tiles.begin; tile < segment.tiles.end; ++tile) {
        const int key = tile * kDecodeKeys + row, ordinal = key / schedule.page_size;
        const bool seen = key < segment.keys.end && key + params.run_length > segment.keys.begin;
        const int page = seen ? cache.page(segment.parts.unit.sequence.index, ordinal) : -1;
        const PageRows rows(params.cache, page, key - ordinal * cache.page_size, policy);

        const int stage = stages.acquire();
        for (int panel = threadIdx.x / runs; panel < Tile::kPanels;
             panel += kThreadsPerGroup / runs) {
          rows.load(shared.cache[stage], panel, row, shared.ring.full[stage]);
        }
        const bool missed = __any_sync(kAllLanes, seen && page < 0);
        stages.fill(warp == 0 ? sizeof(Tile) : 0,
                    [&](int, Barrier&) { (&shared.missed_a_page[stage].x)[warp] = missed; });

        // The queries' place falls free later than the first tile's, but earlier than the second's.
        if (tile > segment.tiles.begin) continue;
        queries.acquire();
        start_queries(params.decode, shared, segment.parts.unit);
        queries.publish_when_copied();
      }
    });
    await_chunks();
  }

  ATTNKIT_DEVICE static void lead(const DecodeParams& params, Shared& shared, int warp) {
    const int thread = threadIdx.x % kThreadsPerGroup;
    RingReader stages(shared.ring);
    RingReader queries(shared.queries);
    RingWriter handover(shared.handover);
    const auto hand_over = [&](PerRow factors) {
      if (thread_column() == 0) shared.factors[thread / kLanesPerRow] = factors;
      handover.publish();
    };

    shared.segments.take([&](const Segment& segment, Range tiles) {
      const DecodeRows<> rows(params, segment, warp * kRowsPerWarp);
      LazySoftmax softmax(params.modifiers.scale);
      Accumulator<kHalfRank> out{};
      bool missed_a_page = false;
      if (tiles.size() > 0) queries.acquire();
      fence_for_async_readers();

      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const int stage = stages.acquire(), first_key = tile * kDecodeKeys;
        const int4 missed = shared.missed_a_page[stage];
        missed_a_page |= (missed.x | missed.y | missed.z | missed.w) != 0;
        Tile& cache = shared.cache[stage];
        clear_hidden_values(cache, segment.keys, first_key, thread);

        Accumulator<kDecodeKeys> scores;
        multiply(scores, shared.q.rows(), cache.rows());
        await<0>(scores);
        if (tile == tiles.end - 1) queries.release();
        rows.hide<true>(scores, first_key);
        RegisterOperand<Element, kDecodeKeys> weights;
        PerRow rescale{1.0F, 1.0F};
        if (!softmax.try_absorb(scores, weights)) {
          rescale = softmax.absorb(scores);
          weights = narrow<Element>(scores);
          out *= rescale;
        }
        multiply_add(out, weights, cache.template columns<kHalfRank>(0));

        handover.acquire();
        shared.weights.store(warp * kRowsPerWarp, weights);
        fence_for_async_readers();
        hand_over(rescale);
        await<0>(out);
        stages.release();
      }

      const OnlineSoftmax::Result result = rows.conclude(softmax, missed_a_page);
      handover.acquire();
      hand_over(result.normaliser);
      rows.write<Element>(out, result);
    });
  }

  ATTNKIT_DEVICE static void follow(const DecodeParams& params, Shared& shared, int warp) {
    const PerRow& factors = shared.factors[threadIdx.x % kThreadsPerGroup / kLanesPerRow];
    RingReader stages(shared.ring);
    RingReader handover(shared.handover);

    shared.segments.take([&](const Segment& segment, Range tiles) {
      Accumulator<kHalfRank> out{};
      for (int left = tiles.size(); left > 0; --left) {
        const Tile& cache = shared.cache[stages.acquire()];
        handover.acquire();
        rescale_if_needed(out, factors);
        multiply_add(out, shared.weights.rows(), cache.template columns<kHalfRank>(kHalfRank));
        await<0>(out);
        stages.release();
        handover.release();
      }
      handover.acquire();
      DecodeRows<>(params, segment, warp * kRowsPerWarp)
          .write<Element>(out, {factors, {}}, kHalfRank);
      handover.release();
    });
  }

  /// Eight lanes take a row of a panel.
  ATTNKIT_DEVICE static void start_queries(const DecodeParams& params, Shared& shared,
                                           const Unit& unit) {
    constexpr int kLanes = kPanelColumns / 8;
#pragma unroll 1
    for (int row = threadIdx.x / kLanes; row < kUnitRows; row += kThreadsPerGroup / kLanes) {
      const auto [token, head] = params.query_of(unit, row);
      const auto* source = params.q.at<Element>(unit.sequence, Axis::kQueries, token, head);
#pragma unroll
      for (int first = 0; first < kLatentWidth; first += kPanelColumns) {
        const int column = first + threadIdx.x % kLanes * 8;
        copy_chunk(shared_address(&shared.q.chunk(row, column)), source, column, l2_policy(true));
      }
    }
  }

  /// A run is copied whole, and a NaN in a hidden slot would survive its weight of 0.
  ATTNKIT_DEVICE static void clear_hidden_values(Tile& cache, Range keys, int first_key,
                                                 int thread) {
    if (keys.begin <= first_key && first_key + kDecodeKeys <= keys.end) return;
    constexpr int kChunks = kLatentRank / 8;
#pragma unroll 1
    for (int row = thread / kChunks; row < kDecodeKeys; row += kThreadsPerGroup / kChunks) {
      if (!keys.contains(first_key + row)) cache.chunk(row, thread % kChunks * 8) = {};
    }
    fence_for_async_readers();
    meet_at(0, kThreadsPerGroup);
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    latent_decode_kernel(const __grid_constant__ LatentDecodeParams params) {
  auto& shared = shared_memory<typename Kernel::Shared>();
  if (threadIdx.x == 0) {
    shared.ring.init(kWarpsPerGroup, 2 * kWarpsPerGroup);
    shared.queries.init_for_copies(kThreadsPerGroup, kWarpsPerGroup);
    shared.handover.init(kWarpsPerGroup, kWarpsPerGroup);
    shared.segments.init(2 * kWarpsPerGroup);
    fence_for_async_readers();
  }
  let_next_kernel_start();
  const DecodeSchedule::Share& share = shared.finder.find(params.decode.schedule);

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpsPerGroup) {
    give_registers<72>();
    Kernel::load(params, shared, share, warp);
  } else if (warp < 2 * kWarpsPerGroup) {
    take_registers<224>();
    Kernel::lead(params.decode, shared, warp % kWarpsPerGroup);
  } else {
    take_registers<208>();
    Kernel::follow(params.decode, shared, warp % kWarpsPerGroup);
  }
}

template <DType kDType>
void launch_latent_decode(const LatentDecodeParams& params, Queue& queue) {
  using Kernel = LatentDecode<ElementOf<kDType>>;
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  static_assert(kBytes <= 227 * 1024);
  queue.launch(latent_decode_kernel<Kernel>,
               {params.decode.schedule.blocks(), Kernel::kThreads, kBytes}, params);
}

}  // namespace attnkit::gpu::sm90
