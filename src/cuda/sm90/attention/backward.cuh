// The backward pass. A block keeps a tile of one axis while the other axis passes by, and forms
//   S = kept_qk · passing_qkᵀ   and   dP = kept_vo · passing_voᵀ.
// Both have the kept axis as rows, so P and dS feed the kept tile's gradients from registers:
//   dv += P · d_out   and   dk += dS · q   with keys kept;   dq += dS · k   with queries kept.
// The fused pass keeps keys and also makes its share of dq, from dS in shared memory. The formulas
// in the main loop are for kept keys; with kept queries, Q and K swap, and so do dO and V.
#pragma once

#include "cuda/sm90/attention/query_sums.cuh"
#include "cuda/sm90/attention/unseen_keys.cuh"
#include "cuda/sm90/tuning.h"
#include "cuda/softmax/gradient.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, int kDim, Features kFeatures, Pass kPass>
struct Backward {
  using Params = BackwardParams;

  static constexpr BackwardTuning kTuning = backward_tuning(kDim, kFeatures);
  static constexpr int kConsumers = 2;
  static constexpr int kConsumerRegisters = 240;
  static constexpr Axis kKept = kept_axis(kPass);
  static constexpr int kKeptRows = kBackwardKeptRows;
  static constexpr int kPassingRows = kTuning.passing_rows;
  static constexpr bool kModified = kFeatures == Features::kModified;
  static constexpr bool kFused = kPass == Pass::kAll;
  static constexpr bool kMakesDv = kPass != Pass::kQueries && kPass != Pass::kKeys;
  static constexpr bool kMakesDs = kPass != Pass::kValues;
  /// Registers that hold dk and dv at head dim 192 have room for only half of dP at a time.
  static constexpr int kGradientColumns = kPassingRows / (kPass == Pass::kKeysAndValues ? 2 : 1);
  static constexpr int kQkStages = 2;
  /// Without dv, d_out or v is done with as soon as dP is, and one stage is enough.
  static constexpr int kVoStages = kMakesDv ? 2 : 1;
  static constexpr int kSumStages = 2;

  using KeptQk = SharedTile<Element, kKeptRows, kDim>;
  using KeptVo = SharedTile<Element, kKeptRows, value_dim(kDim)>;
  using PassingQk = SharedTile<Element, kPassingRows, kDim>;
  using PassingVo = SharedTile<Element, kPassingRows, value_dim(kDim)>;
  using Scores = Accumulator<kPassingRows>;
  using Statistics = TileStatistics<kPassingRows>;
  using ByColumn =
      std::conditional_t<kTuning.holds_lse && !kModified, HeldStatisticsByColumn<kPassingRows>,
                         StatisticsByColumn<kPassingRows>>;

  struct alignas(16) Step {
    int first;
    int partial;
    int head;
    QueryShare share;
  };

  class QueryShares;

  struct Shared {
    PassingQk passing_qk[kQkStages];
    PassingVo passing_vo[kVoStages];
    KeptQk kept_qk;
    Maybe<kMakesDs, KeptVo> kept_vo;
    Maybe<kFused, SharedTile<Element, kKeptRows, kPassingRows>> ds[2];
    Maybe<kFused, QuerySumStages<kSumStages>> query_sums;
    Statistics statistics[kQkStages];  // travel with passing_qk, as the steps do
    Step steps[kQkStages];
    Ring<1> kept;
    Ring<kQkStages> qk;
    Ring<kVoStages> vo;
    Landing landing;  // for whichever warp loads the keys
    WorkQueue<kKept, kKeptRows, kPassingRows, kFeatures> works;

    ATTNKIT_DEVICE void init() {
      constexpr int kWarps = kConsumers * kWarpsPerGroup;
      kept.init(1, kWarps);
      qk.init(1, kWarps);
      vo.init(1, kWarps);
      landing.init();
      works.init(kWarps);
      if constexpr (kFused) query_sums.init();
    }
  };

  ATTNKIT_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp == 0) {
      load_passing(params, shared);
    } else if (warp == 1) {
      load_kept(params, shared);
    } else if constexpr (kFused) {
      if (warp - 2 < kSumStages) shared.query_sums.add_up(warp - 2, params.query_sums);
    }
  }

  ATTNKIT_DEVICE static TmaRows rows_of(const Params& params, const TensorMap& array,
                                        const Work& work, Axis axis, int head) {
    return {array, work.sequence, axis, axis == Axis::kKeys ? head / params.workload.group : head};
  }

  ATTNKIT_DEVICE static void load_kept(const Params& params, Shared& shared) {
    RingWriter kept(shared.kept);
    shared.works.deal(params.workload, [&](const Work& work) {
      const int head = work.head * params.workload.heads_per_work;
      const TmaRows qk = rows_of(params, params.kept_qk, work, kKept, head);
      const TmaRows vo = rows_of(params, params.kept_vo, work, kKept, head);
      if (elect_one()) {
        qk.prefetch<KeptQk>(work.first);
        if constexpr (kMakesDs) vo.prefetch<KeptVo>(work.first);
      }
      // Only dS and dq would show what hidden keys and values hold.
      using Unseen = UnseenKeys<kKeptRows, kFeatures>;
      constexpr bool kClears = kKept == Axis::kKeys && kMakesDs;
      const Unseen unseen =
          kClears ? Unseen(params.workload, work.sequence, head, work.first) : Unseen();
      kept.fill(
          sizeof(KeptQk) + (kMakesDs ? sizeof(KeptVo) : 0),
          [&](int, Mbarrier& done) {
            qk.load_async(shared.kept_qk, work.first, done);
            if constexpr (kMakesDs) vo.load_async(shared.kept_vo, work.first, done);
          },
          kClears && unseen.any(), shared.landing,
          [&](int) {
            unseen.clear(shared.kept_qk);
            if constexpr (kMakesDs) unseen.clear(shared.kept_vo);
          });
    });
  }

  ATTNKIT_DEVICE static void load_passing(const Params& params, Shared& shared) {
    constexpr Axis kPassing = other(kKept);
    constexpr bool kWithStatistics = kPassing == Axis::kQueries;
    constexpr int kQkBytes = sizeof(PassingQk) + (kWithStatistics ? sizeof(Statistics) : 0);
    using Unseen = UnseenKeys<kPassingRows, kFeatures>;
    const int heads = params.workload.heads_per_work;
    RingWriter qk(shared.qk);
    RingWriter vo(shared.vo);

    shared.works.follow(params.workload, [&](const Work& work, const auto& walk,
                                             auto for_each_step) {
      for_each_step([&](int first, bool partial) {
        const int turn = kFused && params.query_sums.ordered ? walk.turn(first) : 0;
        // Heads are the inner loop, so that all key tiles reach a query tile at about one time.
#pragma unroll 1
        for (int head = work.head * heads; head < (work.head + 1) * heads; ++head) {
          // Worked out before the wait, since the consumers are soon waiting for this warp.
          const TmaRows qk_rows = rows_of(params, params.passing_qk, work, kPassing, head);
          const TmaRows vo_rows = rows_of(params, params.passing_vo, work, kPassing, head);
          const int index = params.statistics.index_of(work.sequence, head, first);
          const Unseen unseen = kPassing == Axis::kKeys && partial
                                    ? Unseen(params.workload, work.sequence, head, first)
                                    : Unseen();
          const bool clears = kPassing == Axis::kKeys && unseen.any();
          qk.fill(
              kQkBytes,
              [&](int stage, Mbarrier& done) {
                qk_rows.load_async(shared.passing_qk[stage], first, done);
                if constexpr (kWithStatistics) {
                  tma_load_bulk(shared.statistics[stage],
                                &params.statistics.tile<kPassingRows>(index), done);
                }
                shared.steps[stage] = {first, partial, head, {index, turn}};
              },
              clears, shared.landing, [&](int stage) { unseen.clear(shared.passing_qk[stage]); });
          vo.fill(
              sizeof(PassingVo),
              [&](int stage, Mbarrier& done) {
                vo_rows.load_async(shared.passing_vo[stage], first, done);
              },
              clears, shared.landing, [&](int stage) { unseen.clear(shared.passing_vo[stage]); });
        }
      });
    });
  }

  ATTNKIT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    const Workload& workload = params.workload;
    const float scale = workload.modifiers.scale;
    const int group = warp / kWarpsPerGroup;
    RingReader kept(shared.kept);
    RingReader qk(shared.qk);
    RingReader vo(shared.vo);
    Maybe<kFused, QueryShares> shares(shared, warp);

    shared.works.take([&](const Work& work, int steps) {
      const int first_row = work.first + warp * kRowsPerWarp;
      Accumulator<kDim> d_qk{};
      Accumulator<value_dim(kDim)> d_vo{};
      StatisticsByRow by_row{};
      if constexpr (kKept == Axis::kQueries) by_row = read_statistics(params, work, first_row);
      if (steps > 0) kept.acquire();

      for (int left = steps; left > 0; --left) {
        Scores weights;
        Accumulator<kGradientColumns> gradients{};
        RegisterOperand<Element, kPassingRows> ds;
        const int stage = qk.acquire();
        const Step step = shared.steps[stage];  // now, as reads queue behind the products
        const auto statistics =
            either<kKept == Axis::kQueries>(by_row, ByColumn{shared.statistics[stage]});
        const PassingQk& passing_qk = shared.passing_qk[stage];
        const PassingVo& passing_vo = shared.passing_vo[vo.stage()];
        const auto start_gradients = [&](int first) {
          if constexpr (kMakesDs) {
            if (first == 0) vo.acquire();
            // dP = V dOᵀ
            wgmma(gradients, shared.kept_vo.template rows<64>(64 * group),
                  passing_vo.template rows<kGradientColumns>(first));
          }
        };
        // S = K Qᵀ
        wgmma(weights, shared.kept_qk.template rows<64>(64 * group), passing_qk.rows());
        start_gradients(0);

        const ScoreTile<kKept> tile{work.sequence, step.head, first_row, step.first};
        if constexpr (kModified) {
          auto visible = Visibility<kPassingRows>::everything();
          wgmma_wait<0>(weights, gradients);
          if constexpr (!kMakesDv) vo.release();
          if (step.partial) visible = visibility_of<kPassingRows, kFeatures>(workload, tile);
          to_modified_weights_and_gradients<Element, kFused || kKept == Axis::kQueries>(
              weights, gradients, tile, step.partial, visible, workload.modifiers, statistics);
          ds = narrow<Element>(gradients);
        } else {
          wgmma_wait<kMakesDs>(weights);
          // An ordinary tile takes one branch past both.
          if ((step.partial | statistics.has_maxima()) != 0) {
            if (step.partial) visibility_of<kPassingRows, kFeatures>(workload, tile).apply(weights);
            subtract_maxima(weights, statistics);
          }
          to_weights(weights, scale, statistics);  // P = exp(S - lse)
          if constexpr (kMakesDs) {
#pragma unroll
            for (int first = 0; first < kPassingRows; first += kGradientColumns) {
              if (first > 0) start_gradients(first);
              wgmma_wait<0>(gradients);
              if constexpr (!kMakesDv) vo.release();
              to_score_gradients(gradients, weights, statistics, first);  // dS = P (dP - delta)
              ds.template columns<kGradientColumns>(first) = narrow<Element>(gradients);
            }
          }
        }

        auto p = narrow<Element>(weights);
        if constexpr (kFused) {
          shares.publish(ds);
          wgmma_add(d_vo, p, passing_vo.columns());  // dV += P dO
          Accumulator<64> dq;
          shares.start(dq);                           // dQ = dSᵀ K
          wgmma_add(d_qk, ds, passing_qk.columns());  // dK += dS Q
          shares.await_room();
          wgmma_wait<1>(dq, d_vo);
          vo.release();
          shares.hand_over(dq, step.share);
          wgmma_wait<0>(d_qk);
        } else {
          if constexpr (!kMakesDs) vo.acquire();
          if constexpr (kMakesDv) wgmma_add(d_vo, p, passing_vo.columns());   // dV += P dO
          if constexpr (kMakesDs) wgmma_add(d_qk, ds, passing_qk.columns());  // dK += dS Q
          if constexpr (kMakesDv) {
            wgmma_wait<kMakesDs>(d_vo);
            vo.release();
          }
          if constexpr (kMakesDs) wgmma_wait<0>(d_qk);
        }
        qk.release();
      }

      if (steps > 0) kept.release();
      if constexpr (kMakesDv) {
        store_result<Element>(d_vo, params.dv, work.sequence, kKept, first_row, work.head);
      }
      if constexpr (kMakesDs) {
        d_qk *= PerRow{scale, scale};
        store_result<Element>(d_qk, kKept == Axis::kKeys ? params.dk : params.dq, work.sequence,
                              kKept, first_row, work.head);
      }
    });
    if constexpr (kFused) shares.close();
  }

  /// A consumer's part in dq = dSᵀ · k, which sums over the keys of both consumers.
  class QueryShares {
   public:
    ATTNKIT_DEVICE QueryShares(Shared& shared, int warp)
        : shared_(shared), sums_(shared.query_sums.ring), warp_(warp) {}

    /// Two buffers suffice: whoever has met the other at the next step is done with this one.
    ATTNKIT_DEVICE void publish(const RegisterOperand<Element, kPassingRows>& ds) {
      buffer_ ^= 1;
      shared_.ds[buffer_].store(warp_ * kRowsPerWarp, ds);
      fence_proxy_async();
    }

    ATTNKIT_DEVICE void start(Accumulator<64>& dq) {
      using Piece = QueryPiece<kPassingRows, kDim>;
      const int group = warp_ / kWarpsPerGroup;
      named_barrier_sync(0, kConsumers * kThreadsPerGroup);
      wgmma(dq, shared_.ds[buffer_].template columns<64>(Piece::first_row(group)),
            shared_.kept_qk.template columns<64>(Piece::first_column(group)));
    }

    ATTNKIT_DEVICE void await_room() { sums_.acquire(); }

    ATTNKIT_DEVICE void hand_over(const Accumulator<64>& dq, const QueryShare& share) {
      shared_.query_sums.hand_over(sums_, dq, share);
    }

    ATTNKIT_DEVICE void close() { shared_.query_sums.close(sums_); }

   private:
    Shared& shared_;
    RingWriter<kSumStages> sums_;
    int warp_, buffer_ = 0;
  };

  ATTNKIT_DEVICE static StatisticsByRow read_statistics(const Params& params, const Work& work,
                                                        int first_row) {
    if (first_row >= work.sequence.q_len) return {};
    const Statistics& tile = params.statistics.tile<kPassingRows>(
        params.statistics.index_of(work.sequence, work.head, first_row));
    return {tile, first_row % kPassingRows};
  }
};

template <DType kDType, int kDim, Features kFeatures, int kAt>
void launch_backward(const PassPlanner& plan, Queue& queue) {
  using Element = ElementOf<kDType>;
  constexpr BackwardTuning kTuning = backward_tuning(kDim, kFeatures);
  constexpr Pass kPass = kTuning.passes[kAt];
  const BackwardParams& params = plan(kPass);
  launch_persistent<Backward<Element, kDim, kFeatures, kPass>>(params, queue);
  if constexpr (kAt + 1 < kTuning.pass_count) {
    launch_backward<kDType, kDim, kFeatures, kAt + 1>(plan, queue);
  } else if constexpr (kTuning.fused()) {
    const TileSlots& slots = params.statistics.slots;
    const Workload& workload = params.workload;
    const std::int64_t heads = workload.schedule.heads * workload.heads_per_work;
    queue.launch(round_query_sums<Element, kTuning.passing_rows, kDim>,
                 {.blocks = heads * slots.count, .threads = QuerySumTile::kThreads, .pdl = true},
                 params.query_sums, slots, workload.sequences, params.dq, workload.modifiers.scale);
  }
}

}  // namespace attnkit::gpu::sm90
