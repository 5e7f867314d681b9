// Split-KV decoding at head dims above 256, latents among them.
#pragma once

#include "cuda/decode/share.cuh"
#include "cuda/sm90/tile/segment_queue.cuh"
#include "cuda/sm90/wide/forward_loop.cuh"
#include "cuda/sm90/wide/page_loader.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, Dims kDims, bool kGathered>
struct WideDecode {
  using Loop = WideLoop<Element, kDims, kGathered>;

  static constexpr int kTileBytes =
      kDecodeKeys * sizeof(Element) * (key_dim(kDims) + (kDims == Dims::kLatents ? 0 : 512));

  struct Step {
    int first_key;
    bool last;
  };

  struct Shared {
    typename Loop::Stages stages;
    SegmentQueue segments;
    ShareFinder<kWideThreads> finder;

    ATTNKIT_DEVICE void init(int sharers) {
      stages.init(sharers);
      segments.init(Loop::kLoaders + Loop::kWarpsThatFollowSteps);
    }
  };

  ATTNKIT_DEVICE static void produce(const WideDecodeParams& params, Shared& shared,
                                     const DecodeSchedule::Share& share, int warp) {
    if (warp == 0) {
      return shared.segments.deal([&](auto announce) {
        const bool keeps_records = lane_index() == 0;
        params.plain ? for_each_own_segment<true>(params.decode, share, keeps_records, announce)
                     : for_each_own_segment<false>(params.decode, share, keeps_records, announce);
      });
    }
    const bool dealt = params.decode.k.head_stride == 0;
    const bool read_again =
        (dealt && params.decode.schedule.kv_heads > params.sharers) || !params.plain;
    const auto policy = l2_policy(read_again || share.quota * kTileBytes > kMostBytesEvictedFirst);
    Loop::with_feed(shared.stages, warp - 1, [&](auto feed) {
      shared.segments.take([&](Segment& segment, Range tiles) {
        PageLoader<Element, kGathered>(params, segment, policy).load(tiles, feed);
      });
    });
    cp_async_wait_all();
  }

  ATTNKIT_DEVICE static void lead(const WideDecodeParams& params, Shared& shared, int warp) {
    typename Loop::Leader leader(shared.stages, params.sharers, params.is_bound_by_arithmetic);
    shared.segments.take([&](const Segment& segment, Range tiles) {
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
      OnlineSoftmax::Result result;
      leader.attend(tiles.size() > 0, next, absorb, [&] {
        const DecodeRows<> own = rows_again();
        result = own.conclude(softmax);
        return own.output<Element>(result.normaliser);
      });
      rows_again().write_row_results(result);
    });
    leader.close();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kWideThreads, 1)
    wide_decode_kernel(const __grid_constant__ WideDecodeParams params) {
  auto& shared = shared_memory<typename Kernel::Shared>();
  if (threadIdx.x == 0) {
    shared.init(params.sharers);
    fence_proxy_async();
  }
  pdl_launch_dependents();
  const DecodeSchedule& schedule = params.decode.schedule;
  const DecodeSchedule::Share share =
      params.plain ? find_plain_share(schedule, blockIdx.x) : shared.finder.find(schedule);
  __syncthreads();
  if (params.sharers > 1) cluster_sync();
  take_roles([&](int warp) { Kernel::produce(params, shared, share, warp); },
             [&](auto group, int warp) {
               if constexpr (group() == 0) {
                 Kernel::lead(params, shared, warp);
               } else {
                 Kernel::Loop::follow(shared.stages, params.sharers);
               }
             });
  if (params.sharers > 1) cluster_sync();
}

template <DType kDType, Dims kDims, bool kGathered>
void launch_wide_decode(const WideDecodeParams& params, Queue& queue) {
  using Kernel = WideDecode<ElementOf<kDType>, kDims, kGathered>;
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  static_assert(kBytes <= kMostSharedBytes);
  queue.launch(wide_decode_kernel<Kernel>,
               {.blocks = params.decode.schedule.blocks(),
                .threads = kWideThreads,
                .shared_bytes = kBytes,
                .cluster_blocks = params.sharers},
               params);
}

}  // namespace attnkit::gpu::sm90
