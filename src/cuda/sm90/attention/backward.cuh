// The backward pass. With a tile of one axis kept and the other axis passing by, it forms
//   S = kept_qk · passing_qkᵀ   and   dP = kept_vo · passing_voᵀ.
// Both have the kept axis as rows, so P and dS feed the kept tile's gradients from registers:
//   dv += P · d_out   and   dk += dS · q   with keys kept;   dq += dS · k   with queries kept.
// The fused pass keeps keys and also makes its share of dq, from dS in shared memory. The formulas
// in the main loop are for kept keys; with kept queries, Q and K swap, and so do dO and V.
#pragma once

#include "cuda/sm90/attention/backward_split.cuh"
#include "cuda/sm90/attention/bias.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, HeadDims kDims, Features kFeatures, Pass kPass>
struct Backward : BackwardBlock<Element, kDims, kFeatures, kPass> {
  using Block = BackwardBlock<Element, kDims, kFeatures, kPass>;
  using Block::kFused, Block::kKept, Block::kPart, Block::kPassingRows, Block::kStagesBias;
  using typename Block::Params, typename Block::Shared, typename Block::Step;

  static constexpr bool kMakesDv = kKept == Axis::kKeys;
  /// Registers that hold dk and dv at head dim 192 have room for only half of dP at a time.
  static constexpr int kGradientColumns = kPassingRows / (kPass == Pass::kKeysAndValues ? 2 : 1);

  using Operand = RegisterOperand<Element, kPassingRows>;

  ATTNKIT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    const Workload& workload = params.workload;
    const int group_row = warp / kWarpsPerGroup * kRowsPerGroup;
    typename Block::Readers rings(shared);
    Maybe<kFused, typename Block::Shares> shares(shared.trade(), warp);
    RingReader slices(shared.rounding.ring);

    shared.works.take([&](const Work& work, int steps) {
      const int first_row = work.first + warp * kRowsPerWarp;
      Accumulator<kDims.qk> d_qk{};
      Accumulator<kDims.v> d_vo{};
      StatisticsByRow by_row{};
      if constexpr (kKept == Axis::kQueries) {
        by_row = StatisticsByRow::of<kPassingRows>(params.statistics,
                                                   {work.sequence, work.head, first_row, 0});
      }
      if (steps > 0) rings.kept_vo.acquire(), rings.kept_qk.acquire();

      for (int left = steps; left > 0; --left) {
        Accumulator<kPassingRows> scores;
        Accumulator<kGradientColumns> d_weights;
        Operand p, ds;
        const int stage = rings.qk.acquire();
        const Step step = shared.steps[stage];  // now, as reads queue behind the products
        const auto statistics = either<kKept == Axis::kQueries>(
            by_row, typename Block::ByColumn{shared.statistics[stage]});
        const auto& passing_qk = shared.passing_qk[stage];
        const auto& passing_vo = shared.passing_vo[rings.vo.stage()];
        const auto start_d_weights = [&](int first) {
          // dP = V dOᵀ
          wgmma(d_weights, shared.kept_vo.template rows<64>(group_row),
                passing_vo.template rows<kGradientColumns>(first));
        };
        // S = K Qᵀ
        wgmma(scores, shared.kept_qk.template rows<64>(group_row), passing_qk.rows());
        rings.vo.acquire();
        start_d_weights(0);
        const ScoreTile<kKept> tile{work.sequence, step.head, first_row, step.first};
        const typename Block::Modifiers modifiers(workload.modifiers, work.sequence, step.head);
        const PerRow key_bias = bias_of_rows(workload.modifiers, tile);
        if constexpr (kFused) shares.reserve();
        wgmma_wait<1>(scores);

#pragma unroll
        for (int first = 0; first < kPassingRows; first += kPart) {
          if (first > 0 && first % kGradientColumns == 0) start_d_weights(first);
          const ScoreTile<kKept> part = tile.shifted(first);
          auto& weights = scores.template columns<kPart>(first);
          auto& gradients = d_weights.template columns<kPart>(first % kGradientColumns);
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
          Block::weigh(weights, workload, step, part, statistics, first);  // P = exp(S - lse)
          if (first % kGradientColumns == 0) wgmma_wait<0>(d_weights);
          if (first == 0 && !kMakesDv) rings.vo.release();
          // dS = P (dP - delta)

          to_logit_gradients(gradients, weights, statistics, first, part, modifiers);
          if (modifiers.has(Features::kSoftcap)) gradients *= cap_slopes;
          ds.template columns<kPart>(first) = narrow<Element>(gradients);
          p.template columns<kPart>(first) = narrow<Element>(weights);
        }

        const auto start_dv = [&] { wgmma_add(d_vo, p, passing_vo.columns()); };   // dV += P dO
        const auto start_dk = [&] { wgmma_add(d_qk, ds, passing_qk.columns()); };  // dK += dS Q
        if constexpr (kFused) {
          shares.store(ds);
          if (left == 1) rings.kept_vo.release();
          shares.multiply(shared.kept_qk, start_dv, d_vo, rings.vo, start_dk, d_qk, rings.qk);
        } else {
          if constexpr (kMakesDv) start_dv();
          start_dk();
          if (left == 1) rings.kept_qk.release(), rings.kept_vo.release();
          if constexpr (kMakesDv) wgmma_wait<1>(d_vo), rings.vo.release();
          wgmma_wait<0>(d_qk), rings.qk.release();
        }
      }

      if (kFused && steps > 0) rings.kept_qk.release();
      const ScoreModifiers& all = workload.modifiers;
      if (kMakesDv && all.has<kFeatures>(Features::kDropout)) {
        d_vo *= PerRow{all.dropout_rescale, all.dropout_rescale};
      }
      d_qk *= PerRow{all.scale, all.scale};
      const auto store = [&](const auto& gradient, const Rows& array) {
        store_result<Element>(gradient, array, work.sequence, kKept, first_row, work.head);
      };
      const auto store_gradients = [&] {
        if constexpr (kMakesDv) store(d_vo, params.dv);
        store(d_qk, kMakesDv ? params.dk : params.dq);
      };
      if constexpr (kFused) {
        shared.rounding.round_beside(params, work, steps, warp, slices, store_gradients);
      } else {
        store_gradients();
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

template <DType kDType, HeadDims kDims>
void launch_backward(Features features, const PassPlanner& plan, Queue& queue) {
  using Element = ElementOf<kDType>;
  with_variant<kDims>(
      features, [&]<Features kFeatures>(std::integral_constant<Features, kFeatures>) {
        constexpr BackwardTuning kTuning = backward_tuning(kDims, kFeatures);
        if constexpr (kTuning.fused) {
          const BackwardParams& params = plan(Axis::kKeys);
          launch_persistent<Backward<Element, kDims, kFeatures, Pass::kAll>>(params, queue);
          launch_rounding<Element, kTuning.passing_rows, kDims.qk>(params, queue);
        } else {
          using OfKeys =
              std::conditional_t<kTuning.splits, SplitBackward<Element, kDims, kFeatures>,
                                 Backward<Element, kDims, kFeatures, Pass::kKeysAndValues>>;
          launch_persistent<Backward<Element, kDims, kFeatures, Pass::kQueries>>(
              plan(Axis::kQueries), queue);
          launch_persistent<OfKeys>(plan(Axis::kKeys), queue);
        }
      });
}

}  // namespace attnkit::gpu::sm90
