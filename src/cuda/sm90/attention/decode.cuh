// Attention for few queries, at the speed of memory. One warpgroup gathers the cache and one
// computes, with all the query heads of a GQA group as rows of the same product. Warps that the
// rows leave free take a share of each tile's keys.
#pragma once

#include "cuda/decode/cut_units.cuh"
#include "cuda/decode/share.cuh"
#include "cuda/sm90/attention/cache_loader.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tile/ring.cuh"
#include "cuda/sm90/tile/roles.cuh"
#include "cuda/sm90/tile/segment_queue.cuh"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {

/// Carries a partial softmax from one warp to those that have the same rows.
template <int kDim>
class PartialRelay {
 public:
  ATTNKIT_DEVICE void put(const OnlineSoftmax& softmax, const Accumulator<kDim>& out) {
    softmaxes_[lane_index()] = softmax;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float* values = &out.values[4 * i];
      quads_[i][lane_index()] = {values[0], values[1], values[2], values[3]};
    }
  }

  template <int kWidth>
  ATTNKIT_DEVICE void merge_into(OnlineSoftmax& softmax, Accumulator<kWidth>& out,
                                 int first_column) const {
    const OnlineSoftmax::Rescales by = softmax.merge(softmaxes_[lane_index()]);
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float4 quad = quads_[first_column / 8 + i][lane_index()];
      Accumulator<8> other{{quad.x, quad.y, quad.z, quad.w}};
      out.template columns<8>(8 * i).for_each([&](float& value, int half, int column) {
        value = value * by.own.of[half] + other.at(half, column) * by.other.of[half];
      });
    }
  }

 private:
  static constexpr int kQuads = Accumulator<kDim>::kSize / 4;

  float4 quads_[kQuads][kWarpSize];
  OnlineSoftmax softmaxes_[kWarpSize];
};

template <class Element, class Stored, int kDim, bool kPlain>
struct Decode {
  static constexpr DecodeTuning kTuning = decode_tuning(kDim, sizeof(Stored) == 1);
  static constexpr int kThreads = 2 * kThreadsPerGroup;

  using Products = CacheProducts<Element, Stored, kDim>;

  struct Shared {
    CacheTile<Stored, kDim> k[kTuning.stages], v[kTuning.stages];
    PartialRelay<kDim> relays[kWarpsPerGroup];
    Ring<kTuning.stages> ring;
    ShareFinder<kThreads> finder;
    SegmentQueue segments;
    CutUnits cut;
  };

  /// The whole block calls it, and synchronises in it.
  ATTNKIT_DEVICE static decltype(auto) find_share(const DecodeParams& params, Shared& shared) {
    if constexpr (kPlain) {
      const DecodeSchedule::Share share = find_plain_share(params.schedule, blockIdx.x);
      __syncthreads();
      return share;
    } else {
      return shared.finder.find(params.schedule, blockIdx.x);
    }
  }

  ATTNKIT_DEVICE static void load(const DecodeParams& params, Shared& shared,
                                  const DecodeSchedule::Share& share, int warp) {
    RingWriter stages(shared.ring);
    const bool is_long = reads_much(share, 2 * kDecodeKeys * kDim * sizeof(Stored));
    const auto load_tiles = [&](const Segment& segment) {
      const auto policy = l2_policy(is_long || shares_keys(params.schedule, segment.parts.unit));
      CacheLoader<Stored, kDim, kPlain> loader(params, segment, warp, policy);
      // The lookups run a tile ahead.
#pragma unroll 1
      for (int tile = segment.tiles.begin - 1; tile < segment.tiles.end; ++tile) {
        loader.look_up(tile + 1);
        if (tile < segment.tiles.begin) continue;
        const int stage = stages.acquire();
        loader.start(shared.k[stage], shared.v[stage]);
        stages.publish_when_copied();
      }
    };
    const bool keeps_records = !kPlain && params.partials.arrivals == nullptr && threadIdx.x == 0;
    const auto list = [&](auto announce) {
      for_each_own_segment<kPlain>(params, blockIdx.x, share, keeps_records,
                                   [&](const Segment& segment) {
                                     announce(segment);
                                     load_tiles(segment);
                                   });
    };
    shared.segments.deal(list, warp == 0);
    cp_async_wait_all();
  }

  ATTNKIT_DEVICE static void compute(const DecodeParams& params, Shared& shared, int warp) {
    RingReader stages(shared.ring);
    int cut_units = 0;
    shared.segments.take([&](const Segment& segment, Range tiles) {
      if (params.partials.arrivals != nullptr && segment.parts.count > 1) {
        if (threadIdx.x == kThreadsPerGroup) shared.cut.parts[cut_units] = segment.parts;
        ++cut_units;
      }
      const int row_count = uniform(params.rows_from(segment.parts.unit));
      const int row_warps = row_count <= kRowsPerWarp ? 1 : row_count <= 2 * kRowsPerWarp ? 2 : 4;
      const int first_slice = warp & -row_warps;
      const DecodeRows<kPlain> rows(params, segment, (warp - first_slice) * kRowsPerWarp);
      const auto scaling = rows.scaling();
      const Products products(rows, params.q);

      OnlineSoftmax softmax(1.0F);
      Accumulator<kDim> out{};
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const int first_key = params.schedule.first_key<kPlain>(segment, tile);
        const int stage = stages.acquire();
#pragma unroll 1
        for (int slice = first_slice; slice < first_slice + row_warps; ++slice) {
          const int key = slice * kKeysPerSlice;
          auto scores = products.scores(shared.k[stage], key);  // S = Q Kᵀ
          rows.to_logits(scores, scaling, first_key + key);
          rows.hide(scores, first_key + key);
          rescale_if_needed(out, softmax.absorb(scores));
          Products::add_values(out, scores, shared.v[stage], key);  // O += P V
        }
        stages.release();
      }

      named_barrier_sync(0, kThreadsPerGroup);  // the last segment's relays have been read
      shared.relays[warp].put(softmax, out);
      named_barrier_sync(0, kThreadsPerGroup);
      join(shared, rows, warp, row_warps);
    });
    if (cut_units == 0) return;
    shared.cut.template merge<Element>(params, cut_units, threadIdx.x - kThreadsPerGroup,
                                       kThreadsPerGroup,
                                       [] { named_barrier_sync(0, kThreadsPerGroup); });
  }

  /// The warps that shared the keys of some rows now share their columns.
  ATTNKIT_DEVICE static void join(const Shared& shared, const DecodeRows<kPlain>& rows, int warp,
                                  int row_warps) {
    constexpr int kWidth = 32;
    const int sharers = kWarpsPerGroup >> row_warps / 2, rank = warp >> row_warps / 2;
#pragma unroll 1
    for (int first = rank * kWidth; first < kDim; first += sharers * kWidth) {
      OnlineSoftmax softmax(1.0F);
      Accumulator<kWidth> out{};
#pragma unroll 1
      for (int giver = warp & (row_warps - 1); giver < kWarpsPerGroup; giver += row_warps) {
        shared.relays[giver].merge_into(softmax, out, first);
      }
      Products::put_in_order(out);
      rows.template write<Element>(out, rows.conclude(softmax), first);
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kTuning.blocks_per_multiprocessor)
    decode_kernel(const __grid_constant__ DecodeParams params) {
  constexpr bool kSharesRegisters = Kernel::kTuning.blocks_per_multiprocessor == 2;
  auto& shared = shared_memory<typename Kernel::Shared>();
  if (threadIdx.x == 0) {
    shared.ring.init(kWarpsPerGroup, kWarpsPerGroup);
    shared.segments.init(kWarpsPerGroup);
  }
  pdl_wait();
  pdl_launch_dependents();
  const DecodeSchedule::Share& share = Kernel::find_share(params, shared);

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpsPerGroup) {
    if constexpr (kSharesRegisters) setmaxnreg_dec<88>();
    Kernel::load(params, shared, share, warp);
  } else {
    if constexpr (kSharesRegisters) setmaxnreg_inc<168>();
    Kernel::compute(params, shared, warp - kWarpsPerGroup);
  }
}

template <DType kDType, int kDim>
void launch_decode(bool fp8, const DecodeParams& params, Queue& queue) {
  using Element = ElementOf<kDType>;
  const auto launch = [&]<class Kernel>(Kernel) {
    constexpr int kBytes = sizeof(typename Kernel::Shared);
    static_assert((kBytes + 1024) * Kernel::kTuning.blocks_per_multiprocessor <= 228 * 1024);
    queue.launch(decode_kernel<Kernel>,
                 {params.schedule.blocks(), Kernel::kThreads, kBytes, /*pdl=*/true}, params);
  };
  const auto launch_on = [&]<class Stored>(Stored) {
    params.is_plain() ? launch(Decode<Element, Stored, kDim, true>{})
                      : launch(Decode<Element, Stored, kDim, false>{});
  };
  fp8 ? launch_on(std::uint8_t{}) : launch_on(Element{});
}

}  // namespace attnkit::gpu::sm90
