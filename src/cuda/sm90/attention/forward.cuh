// The forward pass over contiguous keys, which TMA loads a tile at a time.
#pragma once

#include "cuda/sm90/attention/forward_loop.cuh"
#include "cuda/sm90/attention/persistent.cuh"
#include "cuda/sm90/attention/unseen_keys.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/softmax/epilogue.cuh"
#include "cuda/softmax/modifiers.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, int kDim, Features kFeatures>
struct Forward {
  using Params = ForwardParams;

  static constexpr ForwardTuning kTuning = forward_tuning(kDim, kFeatures);
  static constexpr int kConsumers = kTuning.consumers;
  static constexpr int kConsumerRegisters = kTuning.registers;
  static constexpr int kKeys = kTuning.keys;
  static constexpr bool kModified = kFeatures == Features::kModified;

  using Loop = ForwardLoop<Element, kDim, kTuning>;
  using QueryTile = typename Loop::QueryTile;
  using Scores = typename Loop::Scores;
  using Output = typename Loop::Output;
  using Unseen = UnseenKeys<kKeys, kFeatures>;

  struct Shared : Loop::Stages {
    Maybe<kTuning.spare_memory, QueryTile> out;
    Landing landing;
    WorkQueue<Axis::kQueries, kTuning.queries(), kKeys, kFeatures> works;

    ATTNKIT_DEVICE void init() {
      Loop::Stages::init(1);
      landing.init();
      works.init(Loop::kWarps);
    }
  };

  ATTNKIT_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp == 0) load_keys(params, shared);
    if (warp == 1) load_queries(params, shared);
  }

  ATTNKIT_DEVICE static void load_queries(const Params& params, Shared& shared) {
    RingWriter queries(shared.queries);
    shared.works.deal(params.workload, [&](const Work& work) {
      const TmaRows q(params.q, work.sequence, Axis::kQueries, work.head);
      if (Loop::kQueryStages == 1 && elect_one()) q.prefetch<QueryTile>(work.first);
      q.load_next(queries, shared.q, work.first);
    });
  }

  ATTNKIT_DEVICE static void load_keys(const Params& params, Shared& shared) {
    RingWriter keys(shared.keys), values(shared.values);
    shared.works.follow(params.workload, [&](const Work& work, const auto&, auto for_each_step) {
      const int kv_head = work.head / params.workload.group;
      const TmaRows k(params.k, work.sequence, Axis::kKeys, kv_head);
      const TmaRows v(params.v, work.sequence, Axis::kKeys, kv_head);

      // Values trail their keys by one step, as the consumers use them.
      PassingTile previous;
      const auto load_values = [&] {
        const Unseen unseen =
            previous.partial ? Unseen(params.workload, work.sequence, work.head, previous.first)
                             : Unseen();
        values.fill(
            sizeof(shared.v[0]),
            [&](int stage, Mbarrier& done) { v.load_async(shared.v[stage], previous.first, done); },
            unseen.any(), shared.landing, [&](int stage) { unseen.clear(shared.v[stage]); });
      };
      for_each_step([&](int first_key, bool partial) {
        keys.fill(sizeof(shared.k[0]), [&](int stage, Mbarrier& done) {
          k.load_async(shared.k[stage], first_key, done);
          shared.steps[stage] = {first_key, partial};
        });
        if (previous.exists()) load_values();
        previous = {first_key, partial};
      });
      load_values();
    });
  }

  /// What becomes of a warp's scores.
  struct Scoring {
    OnlineSoftmax& softmax;
    const Workload& workload;
    ScoreTile<Axis::kQueries> rows;
    /// Score modifiers leave no registers for them.
    Maybe<kFeatures == Features::kMasked, RowRanges> ranges{workload.mask.program, rows};

    ATTNKIT_DEVICE PerRow absorb(Scores& scores, Step step) const {
      auto tile = rows.shifted(step.first_key);
      if constexpr (kModified) {
        // Hoisted addresses of a bias would make the loop spill its running sums.
        tile.first_row = unhoisted(tile.first_row);
        Scores unused_slopes;
        modify<Element>(scores, unused_slopes, tile, workload.modifiers);
      }
      if constexpr (kFeatures == Features::kMasked) {
        if (step.partial) Visibility<kKeys>::of(workload.mask.program, tile, ranges).apply(scores);
      } else {
        if (step.partial) visibility_of<kKeys, kFeatures>(workload, tile).apply(scores);
      }
      return kModified ? softmax.absorb(scores) : softmax.absorb_quickly(scores);
    }

    ATTNKIT_DEVICE auto operand(Scores& weights, Step step) const {
      if constexpr (kModified) {
        drop_weights(weights, rows.shifted(step.first_key), workload.modifiers);
      }
      return narrow<Element>(weights);
    }
  };

  ATTNKIT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    const int group = warp / kWarpsPerGroup;
    Loop loop(shared, group);
    shared.works.take([&](const Work& work, int steps) {
      const int first_row = work.first + warp * kRowsPerWarp;
      OnlineSoftmax softmax(kModified ? 1.0F : params.workload.modifiers.scale);
      Output out{};
      if (steps > 0) {
        const auto q = loop.acquire_queries().template rows<64>(group * kRowsPerGroup);
        loop.attend(out, q, steps, [&] {
          return Scoring{softmax, params.workload, {work.sequence, work.head, first_row, 0}};
        });
      }
      epilogue(out, softmax, params, shared, work, warp);
    });
    if constexpr (kTuning.spare_memory) tma_store_wait_read();
  }

  ATTNKIT_DEVICE static void epilogue(Output& out, const OnlineSoftmax& softmax,
                                      const Params& params, Shared& shared, const Work& work,
                                      int warp) {
    const int first_row = work.first + warp * kRowsPerWarp;
    forward_epilogue<kFeatures>(out, softmax, params, work, first_row, [&] {
      if constexpr (kTuning.spare_memory) {
        TmaRows(params.out_map, work.sequence, Axis::kQueries, work.head)
            .store_async(narrow<Element>(out), shared.out, warp * kRowsPerWarp, first_row);
      } else {
        store_result<Element>(out, params.out, work.sequence, Axis::kQueries, first_row, work.head);
      }
    });
  }
};

template <DType kDType, int kDim, Features kFeatures>
void launch_forward(const ForwardParams& params, Queue& queue) {
  launch_persistent<Forward<ElementOf<kDType>, kDim, kFeatures>>(params, queue);
}

}  // namespace attnkit::gpu::sm90
