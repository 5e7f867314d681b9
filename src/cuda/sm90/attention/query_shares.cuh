// The consumers' part in dq = dS · k, which sums over the keys of both. They trade dS in shared
// memory, and one consumer makes 64 rows of the product. With only 64 rows in a step they take
// turns, which also keeps one's exponentials beside the other's products.
#pragma once

#include "cuda/sm90/attention/query_sums.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, int kQueries, int kDim>
class QueryShares {
 public:
  static constexpr bool kTakeTurns = kQueries == kRowsPerGroup;
  static constexpr int kStages = 2;

  using ScoreTile = SharedTile<Element, kQueries, kBackwardKeptRows>;
  using Sums = QuerySumStages<kQueries, kDim, kStages>;

  struct Stages {
    /// A step's bias lands here, and each warp replaces its own columns with dS.
    ScoreTile ds[kStages];
    Sums sums;
    Ring<kStages> ring;
    Mbarrier biased[kStages];

    ATTNKIT_DEVICE void init() {
      ring.init(2 * kWarpsPerGroup, kQueries / kRowsPerWarp);
      for (Mbarrier& barrier : biased) barrier.init(1);
      sums.init();
    }

    /// For the loading warp, once for each step.
    ATTNKIT_DEVICE void load_bias(RingWriter<kStages>& writer, const TmaRows& bias, int first_query,
                                  int first_key) {
      writer.fill_for(biased[writer.stage()], sizeof(ScoreTile), [&](int stage, Mbarrier& done) {
        bias.load_async(ds[stage], first_query, done, first_key);
      });
    }
  };

  ATTNKIT_DEVICE QueryShares(Stages& stages, int warp) : stages_(stages), warp_(warp) {}

  ATTNKIT_DEVICE const ScoreTile& bias() const {
    stages_.biased[stage()].wait(lap());
    return stages_.ds[stage()];
  }

  /// This never blocks, but asking takes time, which a running product can hide. Consumers that
  /// meet at every step need not ask.
  ATTNKIT_DEVICE void reserve() {
    if constexpr (kTakeTurns) stages_.ring.empty[stage()].wait(lap() ^ 1);
  }

  ATTNKIT_DEVICE void store(const RegisterOperand<Element, kQueries>& ds) {
    stages_.ds[stage()].store_columns(warp_ * kRowsPerWarp, ds);
  }

  /// Makes a step's three gradients once dS is stored, and releases the rings of d_out and q.
  template <class Keys, class StartDv, class StartDk, class Reader>
  ATTNKIT_DEVICE void multiply(const Keys& k, StartDv start_dv, Accumulator<kDim>& dv,
                               Reader& d_out, StartDk start_dk, Accumulator<kDim>& dk, Reader& q) {
    Accumulator<kDim> dq;
    if constexpr (kTakeTurns) {
      fence_proxy_async();
      stages_.ring.full[stage()].arrive();
      start_dv(), start_dk();
      wgmma_wait<1>(dv), d_out.release();  // dQ takes the registers of P
      if (has_turn()) {
        stages_.ring.full[stage()].wait(lap());
        start(dq, k);
        wgmma_wait<1>(dk), q.release();
        await_room();
        wgmma_wait<0>(dq);
        hand_over(dq);
      } else {
        wgmma_wait<0>(dk), q.release();
      }
    } else {
      start_dv();
      fence_proxy_async();
      named_barrier_sync(0, 2 * kThreadsPerGroup);
      start(dq, k);
      start_dk();
      await_room();
      wgmma_wait<1>(dv, dq), d_out.release();
      hand_over(dq);
      wgmma_wait<0>(dk), q.release();
    }
    ++step_;
  }

  ATTNKIT_DEVICE void close() {
    for (int left = kStages; left > 0; --left, ++step_) {
      if (has_turn()) await_room(), stages_.sums.close(step_, warp_);
    }
  }

 private:
  ATTNKIT_DEVICE bool has_turn() const { return !kTakeTurns || stage() == warp_ / kWarpsPerGroup; }

  /// dQ = dS K
  template <class Keys>
  ATTNKIT_DEVICE void start(Accumulator<kDim>& dq, const Keys& k) {
    const int first_row = kTakeTurns ? 0 : warp_ / kWarpsPerGroup * kRowsPerGroup;
    wgmma(dq, stages_.ds[stage()].template rows<kRowsPerGroup>(first_row), k.columns());
  }

  ATTNKIT_DEVICE void await_room() { stages_.sums.ring.empty[stage()].wait(lap() ^ 1); }

  ATTNKIT_DEVICE void hand_over(const Accumulator<kDim>& dq) {
    stages_.ring.empty[stage()].arrive();
    stages_.sums.hand_over(stage(), warp_, dq);
  }

  ATTNKIT_DEVICE int stage() const { return step_ % kStages; }
  ATTNKIT_DEVICE std::uint32_t lap() const { return step_ / kStages % 2; }

  Stages& stages_;
  int warp_;
  std::uint32_t step_ = 0;
};

}  // namespace attnkit::gpu::sm90
