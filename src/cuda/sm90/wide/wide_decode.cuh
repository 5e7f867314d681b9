// Split-KV decoding at head dims above 256, latents among them.
#pragma once

#include <cooperative_groups.h>

#include "cuda/decode/share.cuh"
#include "cuda/schedule/relay.cuh"
#include "cuda/sm90/tile/segment_queue.cuh"
#include "cuda/sm90/wide/forward_loop.cuh"
#include "cuda/sm90/wide/page_loader.cuh"

namespace attnkit::gpu::sm90 {

/// A short step spends microseconds on fetching code, so only long ones have that of a relay.
template <class Element, Dims kDims, bool kGathered, bool kRelays>
struct WideDecode {
  using Loop = WideLoop<Element, kDims, kGathered>;

  static constexpr int kTileBytes =
      kDecodeKeys * sizeof(Element) * (key_dim(kDims) + (kDims == Dims::kLatents ? 0 : 512));

  struct Step {
    int first_key;
    bool last;
  };

  /// What a baton holds for each thread of the leader.
  struct Progress {
    OnlineSoftmax softmax;
    bool faulty;
  };
  static_assert(sizeof(Progress[kThreadsPerGroup]) <= sizeof(DecodeBaton::progress));

  struct Shared {
    typename Loop::Stages stages;
    SegmentQueue segments;
    ShareFinder<kWideThreads> finder;
    Leg leg;
    bool others_wait;  ///< for a multiprocessor

    ATTNKIT_DEVICE void init(int sharers) {
      stages.init(sharers);
      segments.init(Loop::kLoaders + Loop::kWarpsThatFollowSteps);
    }
  };

  /// Sets the block up and finds its share. False if another block has done that share.
  ATTNKIT_DEVICE static bool start(const WideDecodeParams& params, Shared& shared,
                                   DecodeSchedule::Share& share) {
    const RelayFlags relay(params.decode.relay);
    Leg leg = kRelays ? params.decode.relay.leg_of(blockIdx.x) : Leg{static_cast<int>(blockIdx.x)};
    const bool has_work = !leg.takes_baton || relay.await_baton(leg, 2 * kWarpsPerGroup);
    if (kRelays && threadIdx.x == 0) relay.check_in();
    if (!has_work) return false;
    if (threadIdx.x == 0) {
      shared.init(params.sharers);
      fence_proxy_async();
    }
    const DecodeSchedule& schedule = params.decode.schedule;
    share =
        params.plain ? find_plain_share(schedule, leg.run) : shared.finder.find(schedule, leg.run);
    // A first leg keeps its baton unless other blocks wait. A cluster must agree on that.
    if (kRelays && threadIdx.x == 0) {
      shared.others_wait =
          leg.passes_baton && share.quota >= LegOfShare::kFewestTiles && !relay.all_have_started();
    }
    __syncthreads();
    if (params.sharers > 1) cluster_sync();
    if constexpr (kRelays) {
      if (threadIdx.x == 0) {
        if (leg.passes_baton &&
            !*cooperative_groups::cluster_group::map_shared_rank(&shared.others_wait, 0)) {
          relay.keep_baton(leg);
          leg.passes_baton = false;
        }
        shared.leg = leg;
      }
      __syncthreads();
    }
    return true;
  }

  ATTNKIT_DEVICE static void produce(const WideDecodeParams& params, Shared& shared,
                                     const DecodeSchedule::Share& share, int warp) {
    if (warp == 0) {
      return shared.segments.deal([&](auto announce) {
        const bool keeps_records = lane_index() == 0;
        LegOfShare leg(params.decode.relay, shared.leg, share.quota);
        const auto offer = [&](Segment segment) {
          if (!kRelays || leg.takes(segment)) announce(segment);
        };
        const int run = kRelays ? shared.leg.run : blockIdx.x;
        params.plain ? for_each_own_segment<true>(params.decode, run, share, keeps_records, offer)
                     : for_each_own_segment<false>(params.decode, run, share, keeps_records, offer);
      });
    }
    const bool dealt = params.decode.k.head_stride == 0;
    const bool read_again =
        (dealt && params.decode.schedule.kv_heads > params.sharers) || !params.plain;
    const auto policy = l2_policy(read_again || reads_much(share, kTileBytes));
    Loop::with_feed(shared.stages, warp - 1, [&](auto feed) {
      shared.segments.take([&](Segment& segment, Range tiles) {
        PageLoader<Element, kGathered>(params, segment, policy).load(tiles, feed);
      });
    });
    cp_async_wait_all();
  }

  ATTNKIT_DEVICE static void lead(const WideDecodeParams& params, Shared& shared, int warp) {
    typename Loop::Leader leader(shared.stages, params.sharers, params.is_bound_by_arithmetic);
    shared.segments.take([&](Segment& segment, Range tiles) {
      const DecodeRows<> rows(params.decode, segment, warp * kRowsPerWarp);
      OnlineSoftmax softmax =
          kGathered ? rows.scaling_softmax() : OnlineSoftmax(params.decode.modifiers.scale);
      int tile = tiles.begin;
      const auto next = [&] {
        const int first_key = params.decode.schedule.first_key<!kGathered>(segment, tile);
        return Step{first_key, ++tile == tiles.end};
      };
      const auto absorb = [&](typename Loop::Scores& scores, Step step) {
        rows.hide<!kGathered>(scores, step.first_key);
        return softmax.absorb_quickly(scores);
      };
      // The loop has no registers for what only the epilogue needs.
      const auto rows_again = [&] {
        return DecodeRows<>(params.decode, segment, unhoisted(warp) * kRowsPerWarp);
      };
      const auto baton = [&]() -> DecodeBaton& {
        return *reinterpret_cast<DecodeBaton*>(params.decode.relay.baton_of(shared.leg));
      };
      const auto progress = [&]() -> Progress& {
        return reinterpret_cast<Progress&>(baton().progress[unhoisted_thread() % kThreadsPerGroup]);
      };
      const auto resume = [&](auto use) {
        if (kRelays && uniform(segment.takes_baton)) [[unlikely]] {
          softmax.merge(progress().softmax);
          if (progress().faulty) segment.faulty = true;
          use(rows_again().template in<Element>(baton()));
        }
      };
      OnlineSoftmax::Result result;
      const auto conclude = [&] {
        if (kRelays && uniform(segment.passes_baton)) [[unlikely]] {
          progress() = {softmax, segment.faulty};
          return rows_again().template in<Element>(baton());
        }
        const DecodeRows<> own = rows_again();
        result = own.conclude(softmax);
        return own.output<Element>(result.normaliser);
      };
      leader.attend(tiles.size() > 0, next, absorb, conclude, Absent(), resume);
      if (!kRelays || !segment.passes_baton) rows_again().write_row_results(result);
    });
    leader.close();
  }

  template <int kGroup>
  ATTNKIT_DEVICE static void consume(const WideDecodeParams& params, Shared& shared, int warp) {
    if constexpr (kGroup == 0) {
      lead(params, shared, warp);
    } else {
      Loop::template follow<kRelays>(shared.stages, params.sharers);
    }
    if (kRelays && shared.leg.passes_baton) RelayFlags(params.decode.relay).pass_baton(shared.leg);
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kWideThreads, 1)
    wide_decode_kernel(const __grid_constant__ WideDecodeParams params) {
  auto& shared = shared_memory<typename Kernel::Shared>();
  pdl_launch_dependents();
  DecodeSchedule::Share share;
  if (!Kernel::start(params, shared, share)) return;
  take_roles(
      [&](int warp) { Kernel::produce(params, shared, share, warp); },
      [&](auto group, int warp) { Kernel::template consume<group()>(params, shared, warp); });
  if (params.sharers > 1) cluster_sync();
}

template <DType kDType, Dims kDims, bool kGathered>
void launch_wide_decode(const WideDecodeParams& params, Queue& queue) {
  with_constant<true, false>(params.decode.relay.cut_runs > 0, [&](auto relays) {
    using Kernel = WideDecode<ElementOf<kDType>, kDims, kGathered, relays()>;
    constexpr int kBytes = sizeof(typename Kernel::Shared);
    static_assert(kBytes <= kMostSharedBytes);
    queue.launch(wide_decode_kernel<Kernel>,
                 {.blocks = params.decode.relay.blocks(),
                  .threads = kWideThreads,
                  .shared_bytes = kBytes,
                  .cluster_blocks = params.sharers},
                 params);
  });
}

}  // namespace attnkit::gpu::sm90
