// dk and dv of heads so wide that a consumer's registers hold only one of them. Both consumers take
// the same 64 keys. One makes S, P and dv, and hands P to the other, which makes dP, dS and dk.
#pragma once

#include "cuda/sm90/attention/backward_block.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, HeadDims kDims, Features kFeatures>
struct SplitBackward : BackwardBlock<Element, kDims, kFeatures, Pass::kKeysAndValues> {
  using Block = BackwardBlock<Element, kDims, kFeatures, Pass::kKeysAndValues>;
  using Block::kPart, Block::kPassingRows;
  using typename Block::Params, typename Block::Shared, typename Block::Step;
  using Scores = Accumulator<kPassingRows>;

  ATTNKIT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    if (warp < kWarpsPerGroup) {
      make_dv(params, shared, warp);
    } else {
      make_dk(params, shared, warp - kWarpsPerGroup);
    }
  }

  ATTNKIT_DEVICE static void make_dv(const Params& params, Shared& shared, int warp) {
    const Workload& workload = params.workload;
    typename Block::Readers rings(shared);
    RingWriter trade(shared.trade().rings[warp]);
    shared.works.take([&](const Work& work, int steps) {
      const int first_row = work.first + warp * kRowsPerWarp;
      Accumulator<kDims.v> dv{};
      if (steps > 0) rings.kept_qk.acquire();
      for (int left = steps; left > 0; --left) {
        Scores scores;
        RegisterOperand<Element, kPassingRows> p;
        const int stage = rings.qk.acquire();
        const Step step = shared.steps[stage];
        const typename Block::ByColumn statistics{shared.statistics[stage]};
        wgmma(scores, shared.kept_qk.rows(), shared.passing_qk[stage].rows());  // S = K Qᵀ
        const typename Block::Modifiers modifiers(workload.modifiers, work.sequence, step.head);
        auto& traded = shared.trade().weights[trade.acquire()][warp];
        const auto& d_out = shared.passing_vo[rings.vo.acquire()];
        wgmma_wait<0>(scores);
        if (left == 1) rings.kept_qk.release();

#pragma unroll
        for (int first = 0; first < kPassingRows; first += kPart) {
          const ScoreTile<Axis::kKeys> part{work.sequence, step.head, first_row,
                                            step.first + first};
          auto& weights = scores.template columns<kPart>(first);
          auto factors = modifiers.apply(weights, part);
          Block::weigh(weights, workload, step, part, statistics, first);  // P = exp(S - lse)
          // The other gets P times the softcap's derivative, with a minus if it is dropped.
          factors *= weights;
          if (modifiers.has(Features::kDropout)) {
            modifiers.template for_each_draw<kPart>(part, [&](int half, int column, bool dropped) {
              if (dropped) factors.at(half, column) *= -1.0F, weights.at(half, column) = 0.0F;
            });
          }
          traded.write(factors, first);
          p.template columns<kPart>(first) = narrow<Element>(weights);
        }
        trade.publish();
        rings.qk.release();
        wgmma_add(dv, p, d_out.columns());  // dV += P dO
        wgmma_wait<0>(dv);
        rings.vo.release();
      }
      const float rescale = workload.modifiers.dropout_rescale;
      if (workload.modifiers.has<kFeatures>(Features::kDropout)) dv *= PerRow{rescale, rescale};
      store_result<Element>(dv, params.dv, work.sequence, Axis::kKeys, first_row, work.head);
    });
  }

  ATTNKIT_DEVICE static void make_dk(const Params& params, Shared& shared, int warp) {
    const ScoreModifiers& modifiers = params.workload.modifiers;
    typename Block::Readers rings(shared);
    RingReader trade(shared.trade().rings[warp]);
    shared.works.take([&](const Work& work, int steps) {
      Accumulator<kDims.qk> dk{};
      if (steps > 0) rings.kept_vo.acquire();
      for (int left = steps; left > 0; --left) {
        Scores gradients;
        // dP = V dOᵀ
        wgmma(gradients, shared.kept_vo.rows(), shared.passing_vo[rings.vo.acquire()].rows());
        const int stage = rings.qk.acquire();
        const StatisticsByColumn<kPassingRows> statistics{shared.statistics[stage]};
        wgmma_wait<0>(gradients);
        rings.vo.release();
        if (left == 1) rings.kept_vo.release();

        Scores weights = shared.trade().weights[trade.acquire()][warp].read();
        if (modifiers.has<kFeatures>(Features::kDropout)) {
          weights.for_each([&](float& weight, int half, int column) {
            float& gradient = gradients.at(half, column);
            gradient = weight > 0.0F ? gradient * modifiers.dropout_rescale : 0.0F;
            weight = fabsf(weight);
          });
        }
        to_score_gradients(gradients, weights, statistics);  // dS = P (dP - delta)
        auto ds = narrow<Element>(gradients);
        wgmma_add(dk, ds, shared.passing_qk[stage].columns());  // dK += dS Q
        trade.release();
        wgmma_wait<0>(dk);
        rings.qk.release();
      }
      dk *= PerRow{modifiers.scale, modifiers.scale};
      store_result<Element>(dk, params.dk, work.sequence, Axis::kKeys,
                            work.first + warp * kRowsPerWarp, work.head);
    });
  }
};

}  // namespace attnkit::gpu::sm90
