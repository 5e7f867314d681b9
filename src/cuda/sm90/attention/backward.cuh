// The backward pass. A block keeps a tile of one axis while the other axis passes by, and forms
//   S = kept_qk · passing_qkᵀ   and   dP = kept_vo · passing_voᵀ.
// Both have the kept axis as rows, so P and dS feed the kept tile's gradients from registers:
//   dv += P · d_out   and   dk += dS · q   with keys kept;   dq += dS · k   with queries kept.
// The fused pass keeps keys and also makes its share of dq, from dS in shared memory. The formulas
// in the main loop are for kept keys; with kept queries, Q and K swap, and so do dO and V.
#pragma once

#include "cuda/sm90/attention/bias.cuh"
#include "cuda/sm90/attention/query_shares.cuh"
#include "cuda/sm90/attention/unseen_keys.cuh"
#include "cuda/sm90/tuning.h"
#include "cuda/softmax/gradient.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, HeadDims kDims, Features kFeatures, Pass kPass>
struct Backward {
  using Params = BackwardParams;

  static constexpr BackwardTuning kTuning = backward_tuning(kDims, kFeatures);
  static constexpr int kConsumers = 2;
  static constexpr int kConsumerRegisters = 240;
  static constexpr Axis kKept = kept_axis(kPass);
  static constexpr int kKeptRows = kBackwardKeptRows;
  static constexpr int kPassingRows = kTuning.passing_rows;
  static constexpr int kPart = kTuning.part_columns;
  static constexpr bool kFused = kPass == Pass::kAll;
  static constexpr bool kMakesDv = kPass != Pass::kQueries && kPass != Pass::kKeys;
  static constexpr bool kMakesDs = kPass != Pass::kValues;
  /// Registers that hold dk and dv at head dim 192 have room for only half of dP at a time.
  static constexpr int kGradientColumns = kPassingRows / (kPass == Pass::kKeysAndValues ? 2 : 1);
  static constexpr int kQkStages = 2;
  /// Without dv, d_out or v is done with as soon as dP is, and one stage is enough.
  static constexpr int kVoStages = kMakesDv ? 2 : 1;
  static constexpr bool kStagesBias = stages_bias(kDims, kFeatures);

  using KeptQk = SharedTile<Element, kKeptRows, kDims.qk>;
  using KeptVo = SharedTile<Element, kKeptRows, kDims.v>;
  using PassingQk = SharedTile<Element, kPassingRows, kDims.qk>;
  using PassingVo = SharedTile<Element, kPassingRows, kDims.v>;
  using Scores = Accumulator<kPassingRows>;
  using Statistics = TileStatistics<kPassingRows>;
  using Shares = QueryShares<Element, kPassingRows, kDims.qk>;
  using Modifiers = HeadModifiers<Element, kFeatures>;
  using ByColumn = std::conditional_t<kTuning.holds_lse, HeldStatisticsByColumn<kPassingRows>,
                                      StatisticsByColumn<kPassingRows>>;

  struct alignas(16) Step {
    int first;
    int partial;
    int head;
  };

  struct Shared {
    PassingQk passing_qk[kQkStages];
    PassingVo passing_vo[kVoStages];
    KeptQk kept_qk;
    Maybe<kMakesDs, KeptVo> kept_vo;
    [[no_unique_address]] Maybe<kFused, typename Shares::Stages> shares;  // lends its padding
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
      if constexpr (kFused) shares.init();
    }
  };

  ATTNKIT_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp == 0) {
      load_passing(params, shared);
    } else if (warp == 1) {
      load_kept(params, shared);
    } else if constexpr (kFused) {
      shared.shares.sums.add_up(warp - 2, params.query_sums);
    }
  }

  ATTNKIT_DEVICE static TmaRows rows_of(const Params& params, const TensorMap& array,
                                        const Work& work, Axis axis, int head) {
    return {array, work.sequence, axis, axis == Axis::kKeys ? head / params.workload.group : head};
  }

  ATTNKIT_DEVICE static void load_kept(const Params& params, Shared& shared) {
    RingWriter kept(shared.kept);
    shared.works.deal(params.workload, [&](const Work& work) {
      const int head = kKept == Axis::kKeys ? params.workload.first_head(work) : work.head;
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

  ATTNKIT_DEVICE static auto bias_writer(Shared& shared) {
    if constexpr (kStagesBias) {
      return RingWriter(shared.shares.ring);
    } else {
      return Absent();
    }
  }

  ATTNKIT_DEVICE static void load_passing(const Params& params, Shared& shared) {
    constexpr Axis kPassing = other(kKept);
    constexpr bool kWithStatistics = kPassing == Axis::kQueries;
    constexpr int kQkBytes = sizeof(PassingQk) + (kWithStatistics ? sizeof(Statistics) : 0);
    using Unseen = UnseenKeys<kPassingRows, kFeatures>;
    RingWriter qk(shared.qk);
    RingWriter vo(shared.vo);
    auto biases = bias_writer(shared);

    shared.works.follow(params.workload, [&](const Work& work, const auto& walk,
                                             auto for_each_step) {
      for_each_step([&](int first, bool partial, int head) {
        // Worked out before the wait, since the consumers are soon waiting for this warp.
        const TmaRows qk_rows = rows_of(params, params.passing_qk, work, kPassing, head);
        const TmaRows vo_rows = rows_of(params, params.passing_vo, work, kPassing, head);
        const int index = params.statistics.index_of(work.sequence, head, first);
        if constexpr (kFused) {
          const QuerySums& sums = params.query_sums;
          const QueryShare share{
              index, sums.ordered ? walk.turn(first) : 0, sums.slab_of(work.sequence, head, first),
              ceil_div(min(work.sequence.q_len - first, kPassingRows), kSlabRows)};
          if (elect_one()) shared.shares.sums.share_of(qk.count()) = share;
        }
        const Unseen unseen = kPassing == Axis::kKeys && partial
                                  ? Unseen(params.workload, work.sequence, head, first)
                                  : Unseen();
        // A packed sequence's bias goes on past its last query, and may hold anything there.
        const bool hides_bias = kStagesBias && first + kPassingRows > work.sequence.q_len;
        const bool clears = kPassing == Axis::kKeys && unseen.any();
        qk.fill(
            kQkBytes,
            [&](int stage, Mbarrier& done) {
              qk_rows.load_async(shared.passing_qk[stage], first, done);
              if constexpr (kWithStatistics) {
                tma_load_bulk(shared.statistics[stage],
                              &params.statistics.tile<kPassingRows>(index), done);
              }
              shared.steps[stage] = {first, partial || hides_bias, head};
            },
            clears, shared.landing, [&](int stage) { unseen.clear(shared.passing_qk[stage]); });
        vo.fill(
            sizeof(PassingVo),
            [&](int stage, Mbarrier& done) {
              vo_rows.load_async(shared.passing_vo[stage], first, done);
            },
            clears, shared.landing, [&](int stage) { unseen.clear(shared.passing_vo[stage]); });
        if constexpr (kStagesBias) {
          if (params.workload.modifiers.has<kFeatures>(Features::kBias)) {
            shared.shares.load_bias(biases, {params.bias, work.sequence, Axis::kQueries, head},
                                    first, work.first);
          }
        }
      });
    });
  }

  ATTNKIT_DEVICE static auto shares_of(Shared& shared, int warp) {
    if constexpr (kFused) {
      return Shares(shared.shares, warp);
    } else {
      return Absent();
    }
  }

  ATTNKIT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    const Workload& workload = params.workload;
    const int group = warp / kWarpsPerGroup;
    RingReader kept(shared.kept);
    RingReader qk(shared.qk);
    RingReader vo(shared.vo);
    auto shares = shares_of(shared, warp);

    shared.works.take([&](const Work& work, int steps) {
      const int first_row = work.first + warp * kRowsPerWarp;
      Accumulator<kDims.qk> d_qk{};
      Accumulator<kDims.v> d_vo{};
      StatisticsByRow by_row{};
      if constexpr (kKept == Axis::kQueries) {
        by_row = StatisticsByRow::of<kPassingRows>(params.statistics,
                                                   {work.sequence, work.head, first_row, 0});
      }
      if (steps > 0) kept.acquire();

      for (int left = steps; left > 0; --left) {
        Scores scores;
        Accumulator<kGradientColumns> d_weights;
        RegisterOperand<Element, kPassingRows> p, ds;
        const int stage = qk.acquire();
        const Step step = shared.steps[stage];  // now, as reads queue behind the products
        const auto statistics =
            either<kKept == Axis::kQueries>(by_row, ByColumn{shared.statistics[stage]});
        const PassingQk& passing_qk = shared.passing_qk[stage];
        const PassingVo& passing_vo = shared.passing_vo[vo.stage()];
        const auto start_d_weights = [&](int first) {
          if constexpr (kMakesDs) {
            if (first == 0) vo.acquire();
            // dP = V dOᵀ
            wgmma(d_weights, shared.kept_vo.template rows<64>(64 * group),
                  passing_vo.template rows<kGradientColumns>(first));
          }
        };
        // S = K Qᵀ
        wgmma(scores, shared.kept_qk.template rows<64>(64 * group), passing_qk.rows());
        start_d_weights(0);
        const ScoreTile<kKept> tile{work.sequence, step.head, first_row, step.first};
        const Modifiers modifiers(workload.modifiers, work.sequence, step.head);
        const PerRow key_bias = bias_of_rows(workload.modifiers, tile);
        wgmma_wait<kMakesDs>(scores);

#pragma unroll
        for (int first = 0; first < kPassingRows; first += kPart) {
          if (first > 0 && first % kGradientColumns == 0) start_d_weights(first);
          const ScoreTile<kKept> part = tile.shifted(first);
          auto& weights = scores.template columns<kPart>(first);
          const auto cap_slopes = modifiers.apply(weights, part, [&](float factor) {
            if constexpr (kStagesBias) {
              if (modifiers.has(Features::kKeyBias)) return add_row_bias(weights, factor, key_bias);
              if (modifiers.has(Features::kBias)) {
                return add_bias_tile<kKept>(weights, factor, shares.bias(), warp * kRowsPerWarp,
                                            first);
              }
            }
            add_strided_bias<Element>(weights, factor, part, workload.modifiers.bias);
          });
          // An ordinary tile takes one branch past both.
          if ((step.partial | statistics.has_maxima()) != 0) {
            if (step.partial) visibility_of<kPart, kFeatures>(workload, part).apply(weights);
            subtract_maxima(weights, statistics, first);
          }
          to_weights(weights, workload.modifiers.unit, statistics, first);  // P = exp(S - lse)
          if constexpr (kMakesDs) {
            if (first % kGradientColumns == 0) wgmma_wait<0>(d_weights);
            if (first == 0 && !kMakesDv) vo.release();
            auto& gradients = d_weights.template columns<kPart>(first % kGradientColumns);
            // dS = P (dP - delta)
            to_logit_gradients(gradients, weights, statistics, first, part, modifiers);
            if (modifiers.has(Features::kSoftcap)) gradients *= cap_slopes;
            ds.template columns<kPart>(first) = narrow<Element>(gradients);
          } else {
            modifiers.drop(weights, part);
          }
          p.template columns<kPart>(first) = narrow<Element>(weights);
        }

        if constexpr (kFused) shares.publish(ds);
        if constexpr (!kMakesDs) vo.acquire();
        if constexpr (kMakesDv) wgmma_add(d_vo, p, passing_vo.columns());   // dV += P dO
        if constexpr (kMakesDs) wgmma_add(d_qk, ds, passing_qk.columns());  // dK += dS Q
        if constexpr (kMakesDv) {
          wgmma_wait<kMakesDs>(d_vo);
          vo.release();
        }
        if constexpr (kFused) {
          if (shares.has_turn()) {
            Accumulator<kDims.qk> dq;
            shares.start(dq, shared.kept_qk);  // dQ = dS K
            wgmma_wait<1>(d_qk);
            qk.release();
            shares.await_room();
            wgmma_wait<0>(dq);
            shares.hand_over(dq);
          } else {
            wgmma_wait<0>(d_qk);
            qk.release();
          }
          shares.advance();
        } else {
          if constexpr (kMakesDs) wgmma_wait<0>(d_qk);
          qk.release();
        }
      }

      if (steps > 0) kept.release();
      const ScoreModifiers& all = workload.modifiers;
      if constexpr (kMakesDv) {
        if (all.has<kFeatures>(Features::kDropout))
          d_vo *= PerRow{all.dropout_rescale, all.dropout_rescale};
        store_result<Element>(d_vo, params.dv, work.sequence, kKept, first_row, work.head);
      }
      if constexpr (kMakesDs) {
        d_qk *= PerRow{all.scale, all.scale};
        store_result<Element>(d_qk, kKept == Axis::kKeys ? params.dk : params.dq, work.sequence,
                              kKept, first_row, work.head);
      }
    });
    if constexpr (kFused) shares.close();
  }

  ATTNKIT_DEVICE static PerRow bias_of_rows(const ScoreModifiers& modifiers,
                                            const ScoreTile<kKept>& tile) {
    if (!kStagesBias || !modifiers.has<kFeatures>(Features::kKeyBias)) return {};
    const auto of = [&](int half) {
      return bias_of_key<Element>(modifiers.bias, tile.sequence, tile.head, tile.row(half));
    };
    return {of(0), of(1)};
  }
};

/// Launches the tuning's passes from `kAt` on.
template <class Element, HeadDims kDims, Features kFeatures, int kAt = 0>
void launch_passes(const PassPlanner& plan, Queue& queue) {
  constexpr BackwardTuning kTuning = backward_tuning(kDims, kFeatures);
  constexpr Pass kPass = kTuning.passes[kAt];
  const BackwardParams& params = plan(kPass);
  launch_persistent<Backward<Element, kDims, kFeatures, kPass>>(params, queue);
  if constexpr (kAt + 1 < kTuning.pass_count) {
    launch_passes<Element, kDims, kFeatures, kAt + 1>(plan, queue);
  } else if constexpr (kTuning.fused()) {
    launch_rounding<Element, kTuning.passing_rows, kDims.qk>(params, queue);
  }
}

template <DType kDType, HeadDims kDims>
void launch_backward(Features features, const PassPlanner& plan, Queue& queue) {
  with_variant<kDims>(features, [&](auto variant) {
    launch_passes<ElementOf<kDType>, kDims, variant()>(plan, queue);
  });
}

}  // namespace attnkit::gpu::sm90
