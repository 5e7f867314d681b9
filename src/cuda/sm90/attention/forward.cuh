// The forward pass. A block keeps a tile of queries while the keys and values pass by. Warp
// specialisation, ping-pong and the overlap of softmax and products follow FlashAttention-3.
#pragma once

#include "cuda/sm90/attention/persistent.cuh"
#include "cuda/sm90/attention/unseen_keys.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"
#include "cuda/softmax/epilogue.cuh"
#include "cuda/softmax/modifiers.cuh"

namespace attnkit::gpu::sm90 {

/// Lets the consumers issue their products one after another, round and round.
template <int kConsumers, bool kEnabled>
class PingPong {
 public:
  ATTNKIT_DEVICE explicit PingPong(int group) : group_(group) {
    if (group == kConsumers - 1) pass();
  }

  ATTNKIT_DEVICE void wait() const {
    if constexpr (kEnabled) named_barrier_sync(group_, 2 * kThreadsPerGroup);
  }

  ATTNKIT_DEVICE void pass() const {
    if constexpr (kEnabled) named_barrier_arrive((group_ + 1) % kConsumers, 2 * kThreadsPerGroup);
  }

 private:
  int group_;
};

template <class Element, int kDim, Features kFeatures>
struct Forward {
  using Params = ForwardParams;

  static constexpr ForwardTuning kTuning = forward_tuning(kDim, kFeatures);
  static constexpr int kConsumers = kTuning.consumers;
  static constexpr int kConsumerRegisters = kTuning.registers;
  static constexpr int kQueries = kTuning.queries();
  static constexpr int kKeys = kTuning.keys;
  static constexpr int kQueryStages = kTuning.spare_memory ? 2 : 1;
  static constexpr bool kModified = kFeatures == Features::kModified;

  using QueryTile = SharedTile<Element, kQueries, kDim>;
  using KeyTile = SharedTile<Element, kKeys, kDim>;
  using ValueTile = SharedTile<Element, kKeys, value_dim(kDim)>;
  using Tile = ScoreTile<Axis::kQueries>;
  using Scores = Accumulator<kKeys>;
  using Weights = RegisterOperand<Element, kKeys>;
  using Unseen = UnseenKeys<kKeys, kFeatures>;
  /// Read while the first product runs. Score modifiers leave no registers for them.
  using Ranges = Maybe<kFeatures == Features::kMasked, RowRanges>;
  using Output = Accumulator<value_dim(kDim)>;

  struct alignas(8) Step {
    int first_key;
    int partial;
  };

  struct Shared {
    QueryTile q[kQueryStages];
    KeyTile k[kTuning.stages];
    ValueTile v[kTuning.stages];
    Maybe<kTuning.spare_memory, QueryTile> out;
    Step steps[kTuning.stages];  // travels with k
    Ring<kQueryStages> queries;
    Ring<kTuning.stages> keys, values;
    Landing landing;
    WorkQueue<Axis::kQueries, kQueries, kKeys, kFeatures> works;

    ATTNKIT_DEVICE void init() {
      constexpr int kWarps = kConsumers * kWarpsPerGroup;
      queries.init(1, kWarps);
      keys.init(1, kWarps);
      values.init(1, kWarps);
      landing.init();
      works.init(kWarps);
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
      if (kQueryStages == 1 && elect_one()) q.prefetch<QueryTile>(work.first);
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
            sizeof(ValueTile),
            [&](int stage, Mbarrier& done) { v.load_async(shared.v[stage], previous.first, done); },
            unseen.any(), shared.landing, [&](int stage) { unseen.clear(shared.v[stage]); });
      };
      for_each_step([&](int first_key, bool partial) {
        keys.fill(sizeof(KeyTile), [&](int stage, Mbarrier& done) {
          k.load_async(shared.k[stage], first_key, done);
          shared.steps[stage] = {first_key, partial};
        });
        if (previous.exists()) load_values();
        previous = {first_key, partial};
      });
      load_values();
    });
  }

  ATTNKIT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    const int group = warp / kWarpsPerGroup;
    const PingPong<kConsumers, kTuning.ping_pong> ping_pong(group);
    RingReader queries(shared.queries);
    RingReader keys(shared.keys), values(shared.values);

    shared.works.take([&](const Work& work, int steps) {
      const int first_row = work.first + warp * kRowsPerWarp;
      OnlineSoftmax softmax(kModified ? 1.0F : params.workload.modifiers.scale);
      Output out{};
      if (steps > 0) {
        const auto q = shared.q[queries.acquire()].template rows<64>(group * kRowsPerGroup);
        Scores scores;
        const auto release_keys = [&](bool last) {
          keys.release();
          if (kQueryStages == 1 && last) queries.release();
        };
        const auto tile_of = [&](Step step) {
          return Tile{work.sequence, work.head, first_row, step.first_key};
        };

        const Step first = shared.steps[keys.acquire()];
        wgmma(scores, q, shared.k[keys.stage()].rows());  // S = Q Kᵀ
        const Ranges ranges(params.workload.mask.program, tile_of(first));
        wgmma_wait<0>(scores);
        release_keys(steps == 1);
        absorb(softmax, scores, params.workload, ranges, tile_of(first), first.partial);
        Weights weights = after_dropout(scores, params.workload, tile_of(first));

        // Each step's scores are issued together with the last step's P·V. The softmax between two
        // such pairs sets the pace, so all that can is done while the scores' product runs.
        PerRow rescale{1.0F, 1.0F};
        bool has_keys = false;
        for (int left = steps - 1; left > 0; --left) {
          if (!has_keys) keys.acquire();
          ping_pong.wait();
          wgmma(scores, q, shared.k[keys.stage()].rows());  // S = Q Kᵀ
          const ValueTile& v = shared.v[values.acquire()];
          const Step step = shared.steps[keys.stage()];
          if constexpr (kTuning.defers_rescale) shrink(out, rescale);
          wgmma_add(out, weights, v.columns());  // O += P V
          ping_pong.pass();

          wgmma_wait<1>(scores);
          release_keys(left == 1);
          rescale = absorb(softmax, scores, params.workload, ranges, tile_of(step), step.partial);
          wgmma_wait<0>(out);
          values.release();
          has_keys = keys.try_acquire();
          weights = after_dropout(scores, params.workload, tile_of(step));
          if constexpr (!kTuning.defers_rescale) shrink(out, rescale);
        }
        if constexpr (kQueryStages > 1) queries.release();

        if constexpr (kTuning.defers_rescale) shrink(out, rescale);
        wgmma_add(out, weights, shared.v[values.acquire()].columns());  // O += P V
        wgmma_wait<0>(out);
        values.release();
      }
      epilogue(out, softmax, params, shared, work, warp);
    });
    if constexpr (kTuning.spare_memory) tma_store_wait_read();
  }

  ATTNKIT_DEVICE static PerRow absorb(OnlineSoftmax& softmax, Scores& scores,
                                      const Workload& workload, const Ranges& ranges,
                                      const Tile& tile, bool partial) {
    if constexpr (kModified) {
      Scores unused_slopes;
      modify<Element>(scores, unused_slopes, tile, workload.modifiers);
    }
    if constexpr (kFeatures == Features::kMasked) {
      if (partial) Visibility<kKeys>::of(workload.mask.program, tile, ranges).apply(scores);
    } else {
      if (partial) visibility_of<kKeys, kFeatures>(workload, tile).apply(scores);
    }
    return kModified ? softmax.absorb(scores) : softmax.absorb_quickly(scores);
  }

  ATTNKIT_DEVICE static void shrink(Output& out, PerRow rescale) {
    pin(out);  // or the compiler may move the rescale ahead of the scores' product
    rescale_if_needed(out, rescale);
  }

  ATTNKIT_DEVICE static Weights after_dropout(Scores& weights, const Workload& workload,
                                              const Tile& tile) {
    if constexpr (kModified) drop_weights(weights, tile, workload.modifiers);
    return narrow<Element>(weights);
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
