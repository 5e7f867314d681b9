// A block's tile of a bias's gradient: its terms, and where it lies.
#pragma once

#include "cuda/softmax/bias_sums.h"
#include "cuda/softmax/gradient.cuh"

namespace attnkit::gpu {

/// The bias itself, in the place of the sums.
template <class Element, int kQueries>
ATTNKIT_DEVICE auto read_bias(const ScoreArray& bias, const BiasSums<kQueries>& plan,
                              const BiasTile& own, int warp_row) {
  const Sequence extent{own.sequence, 0, plan.rows, 0, plan.columns};
  const ScoreTile<Axis::kQueries> tile{extent, own.head, own.first_query + warp_row, own.first_key};
  Accumulator<BiasSums<kQueries>::kKeys> values{};
  add_strided_bias<Element>(values, 0.0F, tile, bias);
  return values;
}

/// Adds dS to `sums`, given S in `weights` and dP in `gradients`.
template <Features kFeatures, int kKeys, class Modifiers>
ATTNKIT_DEVICE void add_bias_term(Accumulator<kKeys>& sums, Accumulator<kKeys>& weights,
                                  Accumulator<kKeys>& gradients, Accumulator<kKeys>& bias,
                                  const Workload& workload, const Modifiers& modifiers,
                                  const StatisticsByRow& statistics,
                                  const ScoreTile<Axis::kQueries>& tile, bool partial) {
  const Sequence& sequence = tile.sequence;
  modifiers.apply(weights, tile, [&](float factor) {
    weights.for_each([&](float& score, int half, int column) {
      score = fmaf(score, factor, bias.at(half, column));
    });
  });
  subtract_maxima(weights, statistics);
  to_weights(weights, 1.0F, statistics);
  to_logit_gradients(gradients, weights, statistics, 0, tile, modifiers);
  // Hidden scores may have come to anything.
  if (partial || workload.planned<kFeatures>() || tile.first_row + kRowsPerWarp > sequence.q_len) {
    visibility_of<kKeys, kFeatures>(workload, tile).apply(gradients, 0, 0.0F);
    gradients.for_each([&](float& gradient, int half, int) {
      if (tile.row(half) >= sequence.q_len) gradient = 0.0F;
    });
  }
  sums.for_each([&](float& sum, int half, int column) { sum += gradients.at(half, column); });
}

/// `to` has the plan's shape, and is fp32 or of the dtype of the queries.
template <class Element, int kQueries>
ATTNKIT_DEVICE void store_bias_sums(Accumulator<BiasSums<kQueries>::kKeys>& sums,
                                    const ScoreArray& to, const BiasSums<kQueries>& plan,
                                    const BiasTile& own, int warp_row) {
  const Sequence extent{own.sequence * plan.parts + own.part, 0, plan.rows, 0, plan.columns};
  const ScoreTile<Axis::kQueries> tile{extent, own.head, own.first_query + warp_row, own.first_key};
  with_values<Element>(to, [&](auto* values) {
    for_each_offset(sums, tile, to, [&](float sum, std::int64_t offset, bool inside) {
      if (inside) values[offset] = sum;
    });
  });
}

}  // namespace attnkit::gpu
