// The consumers' side of a forward of 64 rows, whatever fills its stages. At head dim 512 the
// output outgrows one warpgroup's registers, so two share it:
//
//   columns of a tile    0 to 383, the front     384 to 511, the back    RoPE, with the back
//   their queries        leader's registers      shared memory           shared memory
//   their output         follower                leader
//
// The leader makes the scores. The follower runs a tile behind, so that its product fills the
// tensor cores during the leader's softmax. Narrower heads are all front.
//
// Latents are both the keys and the values, so a stage lasts until the follower is done with it.
// Other wide heads have twice the bytes, and pass through in halves of the front.
#pragma once

#include "cuda/decode/rows.cuh"
#include "cuda/sm90/wide/frame.cuh"

namespace attnkit::gpu::sm90 {

/// Tiles that are `kGathered` arrive by cp.async, and nobody has fenced them for the tensor cores.
template <class Element, Dims kDims, bool kGathered>
class WideLoop {
  static constexpr bool kLatents = kDims == Dims::kLatents;
  static constexpr int kFront = min_of(value_dim(kDims), 384);
  static constexpr int kBack = key_dim(kDims) - kFront, kBackValues = value_dim(kDims) - kFront;
  static constexpr int kRope = kBack - kBackValues;
  /// One product makes at most 256 columns.
  static constexpr int kPiece = kBack > 0 ? kFront / 2 : kFront;
  static constexpr int kPerStage = kLatents ? kFront : kPiece;
  static constexpr int kFrontStages = kDims == Dims::k128 ? 6 : 3;
  static constexpr int kBackStages = kDims == Dims::k512 ? 3 : 2;
  static constexpr int kValues = kLatents ? kQk : kVo;  ///< the ring that holds their front

  using Front = WideTile<Element, kPerStage>;
  using Back = WideTile<Element, max_of(kBack, kPanelColumns)>;
  using Weights = RegisterOperand<Element, kWideRows>;

  enum Message : int { kWeights, kOutput, kEnd, kEarlierOutput };
  enum Barrier : int { kLeaderHasWritten, kFollowersTurn };

 public:
  static constexpr int kLoaders = kBack > 0 ? 3 : 2, kWarpsThatFollowSteps = kWarpsPerGroup;

  using Scores = Accumulator<kWideRows>;

  /// A work's queries arrive as if they were its first keys.
  struct Tiles {
    Front fronts[kValues + 1][kFrontStages];
    Back backs[kBack > 0 ? kBackStages : 1];
    Back q;
    /// After the last tile's weights comes the output's place.
    union {
      WideTile<Element, kWideRows> weights;
      OutputRows<Element> outputs[kThreadsPerGroup / kLanesPerRow];
    };
  };

  struct Stages : Tiles {
    PerRow rescales[kThreadsPerGroup / kLanesPerRow];  // travel with the weights
    Message messages[kWarpsPerGroup];
    Ring<kFrontStages> front_rings[kValues + 1];
    Ring<kBackStages> back_ring;
    Ring<1> handover;

    /// The `sharers` of a cluster fill each other's stages.
    ATTNKIT_DEVICE void init(int sharers) {
      for (auto& ring : front_rings) ring.init(kLatents ? 2 : 1, kWarpsPerGroup * sharers);
      back_ring.init(1, kWarpsPerGroup * sharers);
      handover.init(kWarpsPerGroup, kWarpsPerGroup);
    }
  };

  /// Calls `use(feed)` for one of the loaders. `feed(stay, load)` fills its share of the queries or
  /// of one step, by calls of `load(operand, tile, first_column, done)`.
  template <class Use>
  ATTNKIT_DEVICE static void with_feed(Stages& stages, int loader, Use use) {
    if (loader < 2) {
      const Operand operand = kLatents || loader == 0 ? kQk : kVo;
      RingWriter ring(stages.front_rings[operand]);
      use([&](Stay stay, auto load) {
        if (stay == Stay::kKept && operand == kVo) return;
#pragma unroll 1
        for (int first = 0; first < kFront; first += kPerStage) {
          const int own = kLatents ? loader * kPiece : 0;
          Front& front = stages.fronts[operand][ring.acquire()];
          load(operand, front.template part<kPiece>(own), first + own, ring.barrier());
          ring.publish();
        }
      });
    } else if constexpr (kBack > 0) {
      RingWriter ring(stages.back_ring);
      use([&](Stay stay, auto load) {
        Back& keys = stages.backs[ring.acquire()];
        load(kQk, keys, kFront, ring.barrier());
        ring.publish();
        if constexpr (!kLatents) {
          if (stay == Stay::kKept) return;
          Back& values = stages.backs[ring.acquire()];
          load(kVo, values.template part<kBackValues>(0), kFront, ring.barrier());
          ring.publish();
        }
      });
    }
  }

  class Leader {
   public:
    /// The follower `lags` by a step, unless the tiles come so slowly that it is better to free
    /// their stages at once.
    ATTNKIT_DEVICE Leader(Stages& stages, int sharers, bool lags = true)
        : stages_(stages),
          lags_(lags),
          sharers_(sharers),
          fronts_(stages.front_rings[kQk]),
          used_fronts_(stages.front_rings[kQk]),
          backs_(stages.back_ring),
          handover_(stages.handover) {}

    /// Does one work. `next()` says what there is to know of a step, such as whether it is the
    /// `last`, and runs beside its product. `absorb(scores, step)` makes the scores weights, and
    /// returns the rescale of all earlier ones. At the end, `conclude()` gives OutputRows.
    /// Latents whose follower does not lag may have a `widening`. If it `is_needed`, the leader
    /// first calls it on each step's tiles. For a work that another block began, `resume(use)`
    /// calls `use` with the OutputRows that it left.
    template <class Next, class Absorb, class Conclude, class Widening = Absent,
              class Resume = Absent>
    ATTNKIT_DEVICE void attend(bool has_steps, Next next, Absorb absorb, Conclude conclude,
                               Widening widening = Absent(), Resume resume = Absent()) {
      Accumulator<max_of(kBackValues, 8)> out{};
      if (has_steps) {
        Queries q = take_queries();
        if constexpr (!std::is_same_v<Resume, Absent>) {
          resume([&](const OutputRows<Element>& earlier) {
            share_rows(kEarlierOutput, earlier);
            earlier.read(out, kFront);
          });
        }
        has_front_ = false;
        Weights weights;
        PerRow rescale;
        const auto take_step = [&](auto follows_a_step) {
          if constexpr (!follows_a_step()) widen_tiles(widening);
          Scores scores;
          start_scores<follows_a_step() && kBack != 0>(scores, q, out, weights, rescale);
          const auto step = next();
          has_front_ = lags_ && try_acquire(fronts_);
          finish_scores(scores);
          rescale = absorb(scores, step);
          weights = narrow<Element>(scores);
          if constexpr (kBack == 0) hand_over(weights, rescale);
          return step.last;
        };
        for (bool last = false; !last;) {
          last = take_step(std::false_type{});
          while (!last && (lags_ || kBack == 0)) last = take_step(std::true_type{});
          if constexpr (kBack > 0) {
            start_values(out, weights, rescale);
            hand_over(weights, rescale);
            give_turn();
            wgmma_wait<0>(out);
            backs_.release_in_cluster(sharers_);
          }
        }
      }

      const OutputRows<Element> output = conclude();
      share_rows(kOutput, output);
      if constexpr (kBack > 0) output.write(out, kFront);
    }

    ATTNKIT_DEVICE void close() {
      tell(kEnd);
      handover_.publish();
    }

   private:
    using Queries = RegisterOperand<Element, kFront>;

    // Addresses that were made from these once and for all would spill.
    ATTNKIT_DEVICE unsigned thread() const { return unhoisted(thread_); }
    ATTNKIT_DEVICE int own_rows() const { return thread() / kLanesPerRow; }
    ATTNKIT_DEVICE int own_warp() const { return thread() / kWarpSize; }
    ATTNKIT_DEVICE int own_first_row() const { return own_warp() * kRowsPerWarp; }

    ATTNKIT_DEVICE Queries take_queries() {
      Queries q;
#pragma unroll
      for (int first = 0; first < kFront; first += kPerStage) {
        q.template columns<kPerStage>(first) =
            stages_.fronts[kQk][fronts_.acquire()].load_rows(own_first_row());
        if constexpr (!kLatents) fronts_.advance();
        release_after_reading(kLatents ? fronts_ : used_fronts_, sharers_);
      }
      if constexpr (kBack > 0) {
        stages_.q.store(own_first_row(),
                        stages_.backs[backs_.acquire()].load_rows(own_first_row()));
        release_after_reading(backs_, sharers_);
        named_barrier_sync(kLeaderHasWritten, kThreadsPerGroup);
      }
      return q;
    }

    ATTNKIT_DEVICE static void widen_tiles(Absent) {}

    template <class Widening>
    ATTNKIT_DEVICE void widen_tiles(Widening widening) {
      if (!widening.is_needed) return;
      auto* piece = &stages_.fronts[kQk][fronts_.acquire()].template part<kPiece>(0);
#pragma unroll 1
      for (int column = 0; column <= kFront; column += kPiece, ++piece) {
        if (column == kFront) piece = &stages_.backs[backs_.acquire()];
        widening.widen(*piece, column, own_first_row());
      }
      fence_proxy_async();
      named_barrier_sync(kLeaderHasWritten, kThreadsPerGroup);
      has_front_ = true;
    }

    /// The leader's own chain of scores and softmax sets the pace, so all that the last step left
    /// to do is done in the shadow of this one's products.
    template <bool kFinishesLast, class Output>
    ATTNKIT_DEVICE void start_scores(Scores& scores, Queries& q, Output& out, Weights& weights,
                                     PerRow rescale) {
      if (!has_front_) acquire(fronts_, stages_.fronts[kQk]);
      const Front* front = &stages_.fronts[kQk][fronts_.stage()];
      fronts_.advance();
      // Between two products, a look at a barrier would leave the tensor cores idle.
      constexpr bool kAsksEarly = kFinishesLast && !kLatents && !kGathered;
      const bool has_values = kAsksEarly && backs_.try_acquire();
      const bool has_second_half = kAsksEarly && fronts_.try_acquire();
      // S = Q[front] K[front]ᵀ
      const auto multiply = [&]<int kFirst, int kEnd>() {
        auto& left = q.template columns<kEnd - kFirst>(kFirst);
        const auto right = front->template rows_within<kEnd - kFirst>(kFirst % kPerStage);
        kFirst == 0 ? wgmma(scores, left, right) : wgmma_add(scores, left, right);
      };
      if constexpr (kFinishesLast) {
        // Enough is queued to outlast the rescale, and then the handover.
        multiply.template operator()<0, 2 * kPanelColumns>();
        start_values(out, weights, rescale, has_values);
        const bool has_room = handover_.try_acquire();
        multiply.template operator()<2 * kPanelColumns, kPiece>();
        hand_over(weights, rescale, has_room);
        wgmma_wait<1>(out);
        backs_.release_in_cluster(sharers_);
      } else {
        multiply.template operator()<0, kPiece>();
      }
      if constexpr (kBack > 0) {
        if constexpr (!kLatents) {
          if (!has_second_half) acquire(fronts_, stages_.fronts[kQk]);
          front = &stages_.fronts[kQk][fronts_.stage()];
          fronts_.advance();
        }
        const bool has_back = try_acquire(backs_);
        multiply.template operator()<kPiece, kFront>();
        release_front();
        if (!has_back) acquire(backs_, stages_.backs);
        // S += Q[back] K[back]ᵀ
        wgmma_add(scores, stages_.q.rows(), stages_.backs[backs_.stage()].rows());
        if constexpr (kFinishesLast) give_turn();
        release_front();
      }
    }

    ATTNKIT_DEVICE void release_front() {
      if constexpr (kLatents) return;
      wgmma_wait<1>();
      used_fronts_.release_in_cluster(sharers_);
    }

    ATTNKIT_DEVICE void finish_scores(Scores& scores) {
      wgmma_wait<0>(scores);
      if constexpr (kBack == 0) used_fronts_.release_in_cluster(sharers_);
      if constexpr (kBack > 0 && !kLatents) backs_.release_in_cluster(sharers_);
    }

    /// O[back] += P V[back]
    template <class Output>
    ATTNKIT_DEVICE void start_values(Output& out, Weights& weights, PerRow rescale,
                                     bool has_values = false) {
      if (!kLatents && !has_values) acquire(backs_, stages_.backs);
      const Back& back = stages_.backs[backs_.stage()];
      pin(out);  // or the compiler may move the rescale ahead of the scores' product
      rescale_if_needed(out, rescale);
      wgmma_add(out, weights, back.template columns<kBackValues>());
    }

    ATTNKIT_DEVICE void hand_over(const Weights& weights, PerRow rescale, bool has_room = false) {
      tell(kWeights, has_room);
      if (thread_column() == 0) stages_.rescales[own_rows()] = rescale;
      stages_.weights.store(own_first_row(), weights);
      handover_.publish();
    }

    ATTNKIT_DEVICE void share_rows(Message message, const OutputRows<Element>& rows) {
      tell(message);
      if (thread_column() == 0) stages_.outputs[own_rows()] = rows;
      handover_.publish();
    }

    /// The follower has long been ready, but its product must not delay the scores.
    ATTNKIT_DEVICE static void give_turn() {
      named_barrier_arrive(kFollowersTurn, 2 * kThreadsPerGroup);
    }

    ATTNKIT_DEVICE void tell(Message message, bool has_room = false) {
      if (!has_room) handover_.acquire();
      if (lane_index() == 0) stages_.messages[own_warp()] = message;
    }

    Stages& stages_;
    bool lags_;
    int thread_ = threadIdx.x % kThreadsPerGroup;
    int sharers_;
    bool has_front_ = false;
    RingReader<kFrontStages> fronts_, used_fronts_;
    RingReader<kBackStages> backs_;
    RingWriter<1> handover_;
  };

  /// Does what the leader tells it, until that closes.
  template <bool kResumes = false>
  ATTNKIT_DEVICE static void follow(Stages& stages, int sharers) {
    RingReader fronts(stages.front_rings[kValues]), used_fronts(stages.front_rings[kValues]);
    RingReader handover(stages.handover);
    const int own_rows = unhoisted_thread() % kThreadsPerGroup / kLanesPerRow;
    const auto next_message = [&] {
      handover.acquire();
      return uniform(stages.messages[own_rows / 8]);
    };
    const auto take_rows = [&] {
      const OutputRows<Element> rows = stages.outputs[own_rows];
      handover.release();
      return rows;
    };

    for (int message = next_message(); message != kEnd; message = next_message()) {
      Accumulator<kFront> out{};
      if (kResumes && message == kEarlierOutput) [[unlikely]] {
        take_rows().read(out, 0);
        message = next_message();
      }
      if (kLatents && message == kWeights) used_fronts.advance();  // past the queries
      for (; message == kWeights; message = next_message()) {
        fence_proxy_async();  // here, where the wait for it does not hold the leader up
        rescale_if_needed(out, stages.rescales[own_rows]);
#pragma unroll
        for (int first = 0; first < kFront; first += kPiece) {
          const Front& front = kLatents ? stages.fronts[kValues][used_fronts.stage()]
                                        : acquire(fronts, stages.fronts[kValues]);
          if constexpr (!kLatents) fronts.advance();
          if (kBack > 0 && first == 0) named_barrier_sync(kFollowersTurn, 2 * kThreadsPerGroup);
          // O[front] += P V[front]
          wgmma_add(out.template columns<kPiece>(first), stages.weights.rows(),
                    front.template columns<kPiece>(first % kPerStage));
        }
        if constexpr (kPerStage < kFront) {
          wgmma_wait<1>();
          used_fronts.release_in_cluster(sharers);
        }
        wgmma_wait<0>(out);
        handover.release();
        used_fronts.release_in_cluster(sharers);
      }
      take_rows().write(out, 0);
    }
  }

 private:
  template <class Tile, int kStages>
  ATTNKIT_DEVICE static const Tile& acquire(RingReader<kStages>& ring, Tile (&tiles)[kStages]) {
    const Tile& tile = tiles[ring.acquire()];
    if constexpr (kGathered) fence_proxy_async();
    return tile;
  }

  /// Asking early, beside a product, hides the time that it takes.
  template <int kStages>
  ATTNKIT_DEVICE static bool try_acquire(RingReader<kStages>& ring) {
    const bool is_full = ring.try_acquire();
    if constexpr (kGathered) fence_proxy_async();
    return is_full;
  }
};

}  // namespace attnkit::gpu::sm90
