// The forward on a cache: the same loop, fed from pages, with all the query heads of a GQA group as
// rows of one tile.
//
//   walker ─ segments ─┬─ query loader ─────────────────────────────┬─ consumers
//          └ key stream ─ key loader, value loader ─ (fp8) wideners ─┘
#pragma once

#include "cuda/decode/rows.cuh"
#include "cuda/sm90/attention/paged_keys.cuh"
#include "cuda/sm90/attention/widening.cuh"

namespace attnkit::gpu::sm90 {

/// `kModified` is for a mask, a softcap, ALiBi or a scale that is not positive.
template <class Element, int kDim, bool kFp8, bool kModified>
struct Prefill {
  static constexpr ForwardTuning kTuning = prefill_tuning(kDim, kFp8, kModified);
  static constexpr int kRows = kTuning.queries(), kKeys = kTuning.keys;
  static constexpr int kProducers = kFp8 ? 2 : 1;  ///< warpgroups
  static constexpr int kThreads = (kProducers + kTuning.consumers) * kThreadsPerGroup;
  static constexpr int kWideningWarps = 2;  ///< for the keys, and as many for the values
  static constexpr int kLoadingRegisters = registers_to_share(kThreads) -
                                           kTuning.consumers * kTuning.registers -
                                           (kFp8 ? kWideningRegisters : 0);

  using Operand = std::conditional_t<kFp8, __half, Element>;
  using Loop = ForwardLoop<Operand, cache_dims(kDim), kTuning>;
  using Scores = typename Loop::Scores;
  using Source = PagedRows<kKeys, std::conditional_t<kFp8, std::uint8_t, Element>>;

  struct Fp8Stages {
    static constexpr int kStages = kDim == 256 ? 1 : 2;

    Fp8Tile<kKeys, kDim> tiles[2][kStages];  // keys, then values
    Ring<kStages> rings[2];
  };

  struct Shared : Maybe<kFp8, Fp8Stages>, Loop::Stages {
    SegmentQueue segments;
    KeyStream<kKeys> stream;

    ATTNKIT_DEVICE void init() {
      Loop::Stages::init(kFp8 ? kWideningWarps : 1);
      segments.init(Loop::kWarps + 1);
      stream.ring.init(1, kFp8 ? 2 + 2 * kWideningWarps : 2);
      if constexpr (kFp8) {
        for (auto& ring : this->rings) ring.init(1, kWideningWarps);
      }
    }
  };

  ATTNKIT_DEVICE static void produce(const PrefillParams& params, Shared& shared, int warp) {
    if (warp == 0)
      return KeyWalk<kRows, kKeys, kModified>(params, shared.stream).run(shared.segments);
    if (warp == 1) return load_queries(params.decode, shared);
    const bool of_values = warp == 3;
    const Source source(params, of_values ? params.decode.v : params.decode.k,
                        of_values ? params.v : params.k);
    const auto load = [&](auto& ring, auto& stages) {
      RingWriter writer(ring);
      shared.stream.follow([&](const KeyTileId<kKeys>& tile) {
        source.load(tile, writer, stages, of_values, [&](int stage) {
          if (!kFp8 && !of_values) shared.steps[stage] = tile.step;
        });
      });
    };
    if constexpr (kFp8) {
      load(shared.rings[of_values], shared.tiles[of_values]);
    } else {
      with_array(shared, of_values, load);
    }
    cp_async_wait_all();
  }

  /// Calls `use(ring, stages)`. Keys and values of one type share its code.
  template <class Use>
  ATTNKIT_DEVICE static void with_array(Shared& shared, bool of_values, Use use) {
    if constexpr (std::is_same_v<decltype(shared.k), decltype(shared.v)>) {
      use(of_values ? shared.values : shared.keys, of_values ? shared.v : shared.k);
    } else {
      of_values ? use(shared.values, shared.v) : use(shared.keys, shared.k);
    }
  }

  ATTNKIT_DEVICE static void load_queries(const DecodeParams& params, Shared& shared) {
    RingWriter queries(shared.queries);
    shared.segments.take([&](const Segment& segment, Range tiles) {
      if (tiles.size() == 0) return;
      const Unit& unit = segment.parts.unit;
      const GatheredRows<kRows> rows([&](int row) {
        const auto [token, head] = params.query_of(unit, row);
        return params.q.at<Element>(unit.sequence, Axis::kQueries, token, head);
      });
      rows.template load_async<Loop::QueryTile::kPanels>(
          shared.q[queries.acquire()], 0, {0, params.q.columns * int{sizeof(Element)}});
      cp_async_wait_all();
      fence_proxy_async();
      queries.publish();
    });
  }

  ATTNKIT_DEVICE static void widen(Shared& shared, int warp) {
    constexpr int kWideningThreads = kWideningWarps * kWarpSize;
    const bool of_values = warp >= kWideningWarps;
    with_array(shared, of_values, [&](auto& ring, auto& stages) {
      RingReader stored(shared.rings[of_values]);
      RingWriter widened(ring);
      shared.stream.follow([&](const KeyTileId<kKeys>& tile) {
        auto& bytes = shared.tiles[of_values][stored.acquire()];
        const int stage = widened.acquire();
        widen_tile<kWideningThreads>(stages[stage], bytes, threadIdx.x % kWideningThreads);
        if (warp == 0 && lane_index() == 0) shared.steps[stage] = tile.step;
        fence_proxy_async();
        widened.publish();
        stored.release();
      });
    });
  }

  /// What becomes of a warp's scores.
  struct Scoring {
    OnlineSoftmax& softmax;
    const DecodeRows<>& rows;
    PerRow q_scale;
    DecodeRows<>::Scaling scaling = rows.scaling();

    ATTNKIT_DEVICE PerRow absorb(Scores& scores, Step step) const {
      if constexpr (kModified) {
        if constexpr (kFp8) scores *= q_scale;
        rows.to_logits(scores, scaling, step.first_key);
      }
      if (step.partial) rows.template hide<!kModified>(scores, step.first_key);
      return kModified ? softmax.absorb(scores) : softmax.absorb_quickly(scores);
    }
  };

  ATTNKIT_DEVICE static void consume(const PrefillParams& prefill, Shared& shared, int warp) {
    const DecodeParams& params = prefill.decode;
    const int group = warp / kWarpsPerGroup, first_row = warp * kRowsPerWarp;
    Loop loop(shared, group, !kFp8 && prefill.run_length == 0);
    shared.segments.take([&](const Segment& segment, Range tiles) {
      if (uniform(params.rows_from(segment.parts.unit)) <= group * kRowsPerGroup) {
        if (tiles.size() > 0) loop.sit_out(tiles.size());
        return;
      }
      const DecodeRows<> rows(params, segment, first_row);
      OnlineSoftmax softmax(1.0F);
      typename Loop::Output out{};
      if (tiles.size() > 0) {
        auto& q = loop.acquire_queries();
        PerRow q_scale{1.0F, 1.0F};
        if constexpr (!std::is_same_v<Element, Operand>) {
          q_scale = rows_to_half(q, first_row);
          named_barrier_sync(kTuning.consumers + group, kThreadsPerGroup);
        }
        loop.attend(out, q.template rows<64>(group * kRowsPerGroup), tiles.size(), [&] {
          if constexpr (!kModified) softmax = rows.scaling_softmax(q_scale);
          return Scoring{softmax, rows, q_scale};
        });
      }
      DecodeRows<>(params, segment, first_row).write<Element>(out, rows.conclude(softmax));
    });
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    prefill_kernel(const __grid_constant__ PrefillParams params) {
  auto& shared = initialised_shared_memory<typename Kernel::Shared>();
  pdl_wait();
  pdl_launch_dependents();

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpsPerGroup) {
    setmaxnreg_dec<Kernel::kLoadingRegisters>();
    Kernel::produce(params, shared, warp);
  } else if (warp >= Kernel::kProducers * kWarpsPerGroup) {
    setmaxnreg_inc<Kernel::kTuning.registers>();
    Kernel::consume(params, shared, warp - Kernel::kProducers * kWarpsPerGroup);
  } else if constexpr (Kernel::kProducers == 2) {
    setmaxnreg_dec<kWideningRegisters>();
    Kernel::widen(shared, warp - kWarpsPerGroup);
  }
}

template <DType kDType, int kDim, bool kFp8>
void launch_prefill(const PrefillParams& params, Queue& queue) {
  with_constant<false, true>(params.modified, [&](auto modified) {
    using Kernel = Prefill<ElementOf<kDType>, kDim, kFp8, modified()>;
    constexpr int kBytes = sizeof(typename Kernel::Shared);
    static_assert(kBytes <= kMostSharedBytes);
    queue.launch(prefill_kernel<Kernel>,
                 {params.schedule.blocks, Kernel::kThreads, kBytes, /*pdl=*/true}, params);
  });
}

}  // namespace attnkit::gpu::sm90
