// The forward pass over contiguous keys, which TMA loads a tile at a time.
#pragma once

#include "cuda/sm90/attention/bias.cuh"
#include "cuda/sm90/attention/forward_loop.cuh"
#include "cuda/sm90/attention/persistent.cuh"
#include "cuda/sm90/attention/unseen_keys.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/softmax/epilogue.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, HeadDims kDims, Features kFeatures>
struct Forward {
  using Params = ForwardParams;

  static constexpr ForwardTuning kTuning = forward_tuning(kDims, kFeatures);
  static constexpr int kConsumers = kTuning.consumers;
  static constexpr int kConsumerRegisters = kTuning.registers;
  static constexpr int kKeys = kTuning.keys;
  static constexpr bool kGeneral = kFeatures == Features::kGeneral;
  static constexpr bool kStagesBias = stages_bias(kDims, kFeatures);

  using Loop = ForwardLoop<Element, kDims, kTuning>;
  using QueryTile = typename Loop::QueryTile;
  using Scores = typename Loop::Scores;
  using Output = typename Loop::Output;
  using Unseen = UnseenKeys<kKeys, kFeatures>;

  using Biases = BiasStages<Element, kTuning.queries(), kKeys, kFeatures>;

  struct Shared : Loop::Stages, Maybe<kStagesBias, Biases> {
    Maybe<kTuning.stages_output, QueryTile> out;
    Landing landing;
    WorkQueue<Axis::kQueries, kTuning.queries(), kKeys, kFeatures> works;

    ATTNKIT_DEVICE void init() {
      Loop::Stages::init(1);
      landing.init();
      works.init(Loop::kWarps + kStagesBias);
      if constexpr (kStagesBias) this->ring.init(1, Loop::kWarps);
    }
  };

  ATTNKIT_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp == 0) load_keys(params, shared);
    if (warp == 1) load_queries(params, shared);
    if constexpr (kStagesBias) {
      if (warp == 2) load_biases(params, shared);
    }
  }

  ATTNKIT_DEVICE static void load_biases(const Params& params, Shared& shared) {
    const ScoreModifiers& modifiers = params.workload.modifiers;
    RingWriter writer(shared.ring);
    shared.works.take([&](const Work& work, int) {
      if (!modifiers.has<kFeatures>(Biases::kStaged)) return;
      shared.works.with_walk(params.workload, work, [&](const auto& walk) {
        walk.for_each([&](int first_key, bool) {
          shared.load(writer, modifiers, params.bias, work, first_key);
        });
      });
    });
  }

  ATTNKIT_DEVICE static void load_queries(const Params& params, Shared& shared) {
    RingWriter queries(shared.queries);
    const auto load = [&](const Work& work) {
      const TmaRows q(params.q, work.sequence, Axis::kQueries, work.head);
      if (Loop::kQueryStages == 1 && elect_one()) q.prefetch<QueryTile>(work.first);
      q.load_next(queries, shared.q, work.first);
    };
    shared.works.deal(params.workload, load, [](int) {});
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
      for_each_step([&](int first_key, bool partial, int) {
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

  /// A consumer's end of the ring of biases.
  struct BiasReader {
    const Biases& stages;
    RingReader<Biases::kStages> reader;
    int first_row;  ///< the warp's, in the tile

    ATTNKIT_DEVICE BiasReader(Biases& biases, int warp)
        : stages(biases), reader(biases.ring), first_row(warp * kRowsPerWarp) {}
  };

  /// What becomes of a warp's scores.
  struct Scoring {
    OnlineSoftmax& softmax;
    const Workload& workload;
    Maybe<kStagesBias, BiasReader>& biases;
    ScoreTile<Axis::kQueries> rows;
    HeadModifiers<Element, kFeatures> modifiers{workload.modifiers, rows.sequence, rows.head};
    /// Score modifiers leave no registers for them.
    Maybe<kFeatures == Features::kMasked, RowRanges> ranges{workload.mask.program, rows};

    ATTNKIT_DEVICE PerRow absorb(Scores& scores, Step step) const {
      auto tile = rows.shifted(step.first_key);
      // Hoisted addresses of a bias would make the loop spill its running sums.
      if constexpr (kGeneral) tile.first_row = unhoisted(tile.first_row);
      modifiers.apply(scores, tile, [&](float factor) { add_bias(scores, factor, tile); });
      if constexpr (kFeatures == Features::kMasked) {
        if (step.partial) Visibility<kKeys>::of(workload.mask.program, tile, ranges).apply(scores);
      } else {
        if (step.partial) visibility_of<kKeys, kFeatures>(workload, tile).apply(scores);
      }
      const PerRow rescale = kGeneral ? softmax.absorb(scores) : softmax.absorb_quickly(scores);
      modifiers.drop(scores, tile);
      return rescale;
    }

    ATTNKIT_DEVICE void add_bias(Scores& scores, float factor,
                                 const ScoreTile<Axis::kQueries>& tile) const {
      if constexpr (kStagesBias) {
        if (modifiers.has(Biases::kStaged)) {
          return biases.stages.add(biases.reader, workload.modifiers, scores, factor,
                                   biases.first_row);
        }
      }
      add_strided_bias<Element>(scores, factor, tile, workload.modifiers.bias);
    }
  };

  /// The steps of a work that a consumer takes. Where three share the schedulers, leaving out those
  /// in which its rows see no key speeds the others up. A staged bias goes by in all of them.
  ATTNKIT_DEVICE static Range own_steps(const Workload& workload, const Work& work, int steps,
                                        int group, Loop& loop) {
    if (kConsumers < 3 || kStagesBias || steps == 0) return {0, steps};
    const int first = work.first + group * kRowsPerGroup;
    if (!Range{0, uniform(work.sequence.q_len)}.contains(first)) return {};
    if (workload.planned<kFeatures>()) return {0, steps};
    const BandWalk<Axis::kQueries, kRowsPerGroup, kKeys> walk(workload.mask.program.band,
                                                              work.sequence, first);
    const int begin = (loop.next_step().first_key - walk.last_before(kMaxLength).first) / kKeys;
    return {uniform(begin), uniform(begin + walk.count())};
  }

  ATTNKIT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    const int group = warp / kWarpsPerGroup;
    Loop loop(shared, group);
    Maybe<kStagesBias, BiasReader> biases(shared, warp);
    shared.works.take([&](const Work& work, int steps) {
      const int first_row = work.first + warp * kRowsPerWarp;
      OnlineSoftmax softmax(params.workload.modifiers.unit);
      Output out{};
      const Range own = own_steps(params.workload, work, steps, group, loop);
      if (own.size() > 0) {
        loop.skip(own.begin);
        const auto q = loop.acquire_queries().template rows<64>(group * kRowsPerGroup);
        loop.attend(out, q, own.size(), [&] {
          return Scoring{
              softmax, params.workload, biases, {work.sequence, work.head, first_row, 0}};
        });
        loop.skip(steps - own.end);
      } else if (steps > 0) {
        loop.sit_out(steps);
      }
      epilogue(out, softmax, params, shared, work, warp);
    });
    if constexpr (kTuning.stages_output) tma_store_wait_read();
  }

  ATTNKIT_DEVICE static void epilogue(Output& out, const OnlineSoftmax& softmax,
                                      const Params& params, Shared& shared, const Work& work,
                                      int warp) {
    const int first_row = work.first + warp * kRowsPerWarp;
    forward_epilogue<kFeatures>(out, softmax, params, work, first_row, [&] {
      if constexpr (kTuning.stages_output) {
        TmaRows(params.out_map, work.sequence, Axis::kQueries, work.head)
            .store_async(narrow<Element>(out), shared.out, warp * kRowsPerWarp, first_row);
      } else {
        store_result<Element>(out, params.out, work.sequence, Axis::kQueries, first_row, work.head);
      }
    });
  }
};

template <DType kDType, HeadDims kDims>
void launch_forward(const ForwardParams& params, Queue& queue) {
  with_variant<kDims>(params.workload.modifiers.features, [&](auto features) {
    launch_persistent<Forward<ElementOf<kDType>, kDims, features()>>(params, queue);
  });
}

}  // namespace attnkit::gpu::sm90
