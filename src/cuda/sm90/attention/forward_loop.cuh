// The consumers' side of every tiled forward: a block keeps a tile of queries while keys and values
// pass by, from whatever source. Warp specialisation, ping-pong and the overlap of softmax and
// products follow FlashAttention-3.
#pragma once

#include "cuda/sm90/tile/roles.cuh"
#include "cuda/sm90/tuning.h"
#include "cuda/softmax/online.cuh"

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

struct alignas(8) Step {
  int first_key;
  int partial;  ///< whether any of its scores is hidden
};

template <class Element, HeadDims kDims, ForwardTuning kTuning>
class ForwardLoop {
 public:
  static constexpr int kQueryStages = kTuning.query_stages;
  static constexpr int kWarps = kTuning.consumers * kWarpsPerGroup;

  using QueryTile = SharedTile<Element, kTuning.queries(), kDims.qk>;
  using KeyTile = SharedTile<Element, kTuning.keys, kDims.qk>;
  using ValueTile = SharedTile<Element, kTuning.keys, kDims.v>;
  using Scores = Accumulator<kTuning.keys>;
  using Weights = RegisterOperand<Element, kTuning.keys>;
  using Output = Accumulator<kDims.v>;

  /// What the producers fill.
  struct Stages {
    QueryTile q[kQueryStages];
    KeyTile k[kTuning.stages];
    ValueTile v[kTuning.stages];
    Step steps[kTuning.stages];  // travels with k
    Ring<kQueryStages> queries;
    Ring<kTuning.stages> keys, values;

    /// So many warps fill each tile of keys, and each of values.
    ATTNKIT_DEVICE void init(int writers) {
      queries.init(1, kWarps);
      keys.init(writers, kWarps);
      values.init(writers, kWarps);
    }
  };

  /// Tiles that are `gathered` arrive by cp.async, and nobody has fenced them for the tensor cores.
  ATTNKIT_DEVICE ForwardLoop(Stages& stages, int group, bool gathered = false)
      : stages_(stages),
        gathered_(gathered),
        ping_pong_(group),
        queries_(stages.queries),
        keys_(stages.keys),
        values_(stages.values) {}

  ATTNKIT_DEVICE QueryTile& acquire_queries() { return stages_.q[queries_.acquire()]; }

  /// Takes one or more `steps`, and releases the queries. `start()` runs beside the first
  /// product. Its result has `absorb(scores, step)`, which makes the scores weights and returns the
  /// rescale of all earlier ones.
  template <class Queries, class Start>
  ATTNKIT_DEVICE void attend(Output& out, Queries q, int steps, Start start) {
    Scores scores;
    const Step first = stages_.steps[keys_.acquire()];
    fence_gathered();
    wgmma(scores, q, stages_.k[keys_.stage()].rows());  // S = Q Kᵀ
    const auto scoring = start();
    wgmma_wait<0>(scores);
    release_keys(steps == 1);
    scoring.absorb(scores, first);
    Weights weights = narrow<Element>(scores);

    // Each step's scores are issued together with the last step's P·V. The softmax between two
    // such pairs sets the pace, so all that can is done while the scores' product runs.
    PerRow rescale{1.0F, 1.0F};
    bool has_keys = false;
    for (int left = steps - 1; left > 0; --left) {
      if (!has_keys) acquire_keys();
      ping_pong_.wait();
      wgmma(scores, q, stages_.k[keys_.stage()].rows());  // S = Q Kᵀ
      const ValueTile& v = stages_.v[values_.acquire()];
      const Step step = stages_.steps[keys_.stage()];
      if constexpr (kTuning.defers_rescale) shrink(out, rescale);
      add_values(out, weights, v);
      ping_pong_.pass();

      wgmma_wait<kTuning.value_products>(scores);
      release_keys(left == 1);
      rescale = scoring.absorb(scores, step);
      wgmma_wait<0>(out);
      values_.release();
      has_keys = keys_.try_acquire() && !gathered_;
      weights = narrow<Element>(scores);
      if constexpr (!kTuning.defers_rescale) shrink(out, rescale);
    }
    if constexpr (kQueryStages > 1) queries_.release();

    if constexpr (kTuning.defers_rescale) shrink(out, rescale);
    const ValueTile& v = stages_.v[values_.acquire()];
    fence_gathered();
    add_values(out, weights, v);
    wgmma_wait<0>(out);
    values_.release();
  }

  /// Lets `steps` go by that have nothing for this consumer, before or after those that it attends
  /// to.
  ATTNKIT_DEVICE void skip(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      ping_pong_.wait(), ping_pong_.pass();
      skip_step();
    }
  }

  /// The same for all the steps of a work.
  ATTNKIT_DEVICE void sit_out(int steps) {
    queries_.acquire(), queries_.release();
    skip_step();
    skip(steps - 1);
  }

  ATTNKIT_DEVICE const Step& next_step() { return stages_.steps[keys_.acquire()]; }

 private:
  ATTNKIT_DEVICE void skip_step() {
    keys_.acquire(), keys_.release();
    values_.acquire(), values_.release();
  }

  /// O += P V
  ATTNKIT_DEVICE static void add_values(Output& out, Weights& weights, const ValueTile& v) {
    constexpr int kWidth = Output::kColumns / kTuning.value_products;
#pragma unroll
    for (int first = 0; first < Output::kColumns; first += kWidth) {
      wgmma_add(out.template columns<kWidth>(first), weights, v.template columns<kWidth>(first));
    }
  }

  ATTNKIT_DEVICE void fence_gathered() const {
    if (gathered_) fence_proxy_async();
  }

  /// One fence serves the step's keys and the last step's values.
  ATTNKIT_DEVICE void acquire_keys() {
    keys_.acquire();
    if (gathered_) values_.acquire();
    fence_gathered();
  }

  ATTNKIT_DEVICE void release_keys(bool last) {
    keys_.release();
    if (kQueryStages == 1 && last) queries_.release();
  }

  ATTNKIT_DEVICE static void shrink(Output& out, PerRow rescale) {
    pin(out);  // or the compiler may move the rescale ahead of the scores' product
    rescale_if_needed(out, rescale);
  }

  Stages& stages_;
  bool gathered_;
  PingPong<kTuning.consumers, kTuning.ping_pong> ping_pong_;
  RingReader<kQueryStages> queries_;
  RingReader<kTuning.stages> keys_, values_;
};

}  // namespace attnkit::gpu::sm90
