// A block of the backward: its shared memory, and the warps that fill it. It keeps a tile of one
// axis while the other axis passes by.
#pragma once

#include "cuda/sm90/attention/query_shares.cuh"
#include "cuda/sm90/attention/rounding.cuh"
#include "cuda/sm90/attention/unseen_keys.cuh"
#include "cuda/sm90/tuning.h"
#include "cuda/softmax/gradient.cuh"

namespace attnkit::gpu::sm90 {

/// The weights of a step on their way from one consumer to the other, in the order of their
/// registers.
template <int kColumns>
struct WeightStages {
  static constexpr int kStages = 2;

  RegisterImage<kColumns> weights[kStages][kWarpsPerGroup];
  Ring<kStages> rings[kWarpsPerGroup];  // only a pair of warps meets

  ATTNKIT_DEVICE void init() {
    for (auto& ring : rings) ring.init(1, 1);
  }
};

template <class Element, HeadDims kDims, Features kFeatures, Pass kPass>
struct BackwardBlock {
  using Params = BackwardParams;

  static constexpr BackwardTuning kTuning = backward_tuning(kDims, kFeatures);
  static constexpr int kConsumers = 2;
  static constexpr int kConsumerRegisters = 240;
  static constexpr Axis kKept = kept_axis(kPass);
  static constexpr int kKeptRows = kTuning.kept_rows(kKept);
  static constexpr int kPassingRows = kTuning.passing_rows;
  static constexpr int kPart = kTuning.part_columns;
  static constexpr bool kFused = kPass == Pass::kAll;
  static constexpr bool kSplit = kKeptRows == kRowsPerGroup;
  static constexpr int kQkStages = 2;
  /// Without dv, v is done with as soon as dP is, and one stage is enough.
  static constexpr int kVoStages = kKept == Axis::kKeys ? 2 : 1;
  static constexpr bool kStagesBias = stages_bias(kDims, kFeatures);

  using KeptQk = SharedTile<Element, kKeptRows, kDims.qk>;
  using KeptVo = SharedTile<Element, kKeptRows, kDims.v>;
  using PassingQk = SharedTile<Element, kPassingRows, kDims.qk>;
  using PassingVo = SharedTile<Element, kPassingRows, kDims.v>;

  using Statistics = TileStatistics<kPassingRows>;

  using Shares = QueryShares<Element, kPassingRows, kDims.qk>;
  /// What the consumers pass each other.
  using Trade = std::conditional_t<kFused, typename Shares::Stages,
                                   Maybe<kSplit, WeightStages<kPassingRows>>>;
  using Modifiers = HeadModifiers<Element, kFeatures>;
  using ByColumn = std::conditional_t<kTuning.holds_lse, HeldStatisticsByColumn<kPassingRows>,
                                      StatisticsByColumn<kPassingRows>>;

  struct alignas(16) Step {
    int first;
    int partial;
    int head;
  };

  struct Operands {
    PassingQk passing_qk[kQkStages];
    PassingVo passing_vo[kVoStages];
    KeptQk kept_qk;
    KeptVo kept_vo;
  };

  /// A base lends its padding to the members. So would [[no_unique_address]], but not in nvcc 12.6.
  struct Shared : Operands, Trade {
    Statistics statistics[kQkStages];  // travel with passing_qk, as the steps do
    Step steps[kQkStages];
    Ring<1> kept[2];  // apart, as the next kept_vo can load during the last step
    Ring<kQkStages> qk;
    Ring<kVoStages> vo;
    EarlyRounding<Element, kPassingRows, kDims.qk> rounding;  // if fused
    Landing landing;                                          // for whichever warp loads the keys
    WorkQueue<kKept, kKeptRows, kPassingRows, kFeatures> works;

    ATTNKIT_DEVICE Trade& trade() { return *this; }

    ATTNKIT_DEVICE void init() {
      constexpr int kWarps = kConsumers * kWarpsPerGroup;
      for (Ring<1>& ring : kept) ring.init(1, kKeptRows / kRowsPerWarp);
      qk.init(1, kWarps);
      vo.init(1, kWarps);
      rounding.init(kWarps);
      landing.init();
      works.init(kWarps);
      if constexpr (kFused || kSplit) trade().init();
    }
  };

  ATTNKIT_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp == 0) {
      load_passing(params, shared);
    } else if (warp == 1) {
      load_kept(params, shared);
    } else if constexpr (kFused) {
      shared.trade().sums.add_up(warp - 2, params.query_sums);
    }
  }

  ATTNKIT_DEVICE static TmaRows rows_of(const Params& params, const TensorMap& array,
                                        const Work& work, Axis axis, int head) {
    return {array, work.sequence, axis, axis == Axis::kKeys ? head / params.workload.group : head};
  }

  ATTNKIT_DEVICE static void load_kept(const Params& params, Shared& shared) {
    RingWriter kept_qk(shared.kept[0]), kept_vo(shared.kept[1]), slices(shared.rounding.ring);
    const auto prepare = [&](const Work& work) {
      const int head = kKept == Axis::kKeys ? params.workload.first_head(work) : work.head;
      const TmaRows qk = rows_of(params, params.kept_qk, work, kKept, head);
      const TmaRows vo = rows_of(params, params.kept_vo, work, kKept, head);
      if (elect_one()) qk.prefetch<KeptQk>(work.first), vo.prefetch<KeptVo>(work.first);
      using Unseen = UnseenKeys<kKeptRows, kFeatures>;
      constexpr bool kClears = kKept == Axis::kKeys;
      const Unseen unseen =
          kClears ? Unseen(params.workload, work.sequence, head, work.first) : Unseen();
      const auto load = [&](RingWriter<1>& ring, const TmaRows& rows, auto& tile) {
        ring.fill(
            sizeof(tile), [&](int, Mbarrier& done) { rows.load_async(tile, work.first, done); },
            kClears && unseen.any(), shared.landing, [&](int) { unseen.clear(tile); });
      };
      if constexpr (kFused) load(kept_vo, vo, shared.kept_vo);
      load(kept_qk, qk, shared.kept_qk);
      if constexpr (!kFused) load(kept_vo, vo, shared.kept_vo);
    };
    shared.works.deal(params.workload, prepare, [&](int number) {
      if constexpr (kFused) shared.rounding.choose(params, number, slices);
    });
  }

  ATTNKIT_DEVICE static auto bias_writer(Shared& shared) {
    if constexpr (kStagesBias) {
      return RingWriter(shared.trade().ring);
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
      [[maybe_unused]] int left = work.steps;
      for_each_step([&](int first, bool partial, int head) {
        // Worked out before the wait, since the consumers are soon waiting for this warp.
        const TmaRows qk_rows = rows_of(params, params.passing_qk, work, kPassing, head);
        const TmaRows vo_rows = rows_of(params, params.passing_vo, work, kPassing, head);
        const int index = params.statistics.index_of(work.sequence, head, first);
        if constexpr (kFused) {
          const QuerySums& sums = params.query_sums;
          const QueryShare share{
              index, sums.ordered ? walk.turn(first) : 0, sums.slab_of(work.sequence, head, first),
              ceil_div(min(work.sequence.q_len - first, kPassingRows), kSlabRows),
              --left < kReportsOfAWork && sums.rounding_lag > 0 ? params.line_of(work) : -1};
          if (elect_one()) shared.trade().sums.share_of(qk.count()) = share;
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
            shared.trade().load_bias(biases, {params.bias, work.sequence, Axis::kQueries, head},
                                     first, work.first);
          }
        }
      });
    });
  }

  /// What a consumer has of both axes' rings.
  struct Readers {
    RingReader<1> kept_qk, kept_vo;
    RingReader<kQkStages> qk;
    RingReader<kVoStages> vo;

    ATTNKIT_DEVICE explicit Readers(Shared& shared)
        : kept_qk(shared.kept[0]), kept_vo(shared.kept[1]), qk(shared.qk), vo(shared.vo) {}
  };

  /// P = exp(S - lse), for the modified scores from column `first` of a step on.
  template <int kColumns, class Known>
  ATTNKIT_DEVICE static void weigh(Accumulator<kColumns>& scores, const Workload& workload,
                                   const Step& step, const ScoreTile<kKept>& part,
                                   const Known& statistics, int first) {
    // An ordinary tile takes one branch past both.
    if ((step.partial | statistics.has_maxima()) != 0) {
      if (step.partial) visibility_of<kColumns, kFeatures>(workload, part).apply(scores);
      subtract_maxima(scores, statistics, first);
    }
    to_weights(scores, workload.modifiers.unit, statistics, first);
  }
};

}  // namespace attnkit::gpu::sm90
