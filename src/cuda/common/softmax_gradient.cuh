// Recomputes a tile of attention weights P from the saved lse, and the gradient of the scores:
//   dS = P * (dP - delta),  where delta = out . d_out - d_lse for each query.
#pragma once

#include "cuda/common/modifiers.cuh"
#include "cuda/common/statistics.h"

namespace attnkit::gpu {

/// The statistics of a thread's two rows, when rows are queries.
struct StatisticsByRow {
  PerRow row_lse, row_delta;

  ATTNKIT_DEVICE float lse(int half, int) const { return row_lse.of[half]; }
  ATTNKIT_DEVICE float delta(int half, int) const { return row_delta.of[half]; }
};

/// The statistics of a thread's columns, when columns are queries.
template <int kColumns>
struct StatisticsByColumn {
  const TileStatistics<kColumns>& tile;

  ATTNKIT_DEVICE float lse(int, int column) const { return read(tile.lse, column); }
  ATTNKIT_DEVICE float delta(int, int column) const { return read(tile.delta, column); }

  ATTNKIT_DEVICE static float read(const float* values, int column) {
    const float2 pair = reinterpret_cast<const float2*>(values + thread_column())[column / 2];
    return column % 2 == 0 ? pair.x : pair.y;
  }
};

/// The same with each lse read at once, into registers.
template <int kColumns>
struct HeldStatisticsByColumn : StatisticsByColumn<kColumns> {
  float held[kColumns / 8][2];

  ATTNKIT_DEVICE explicit HeldStatisticsByColumn(const TileStatistics<kColumns>& statistics)
      : StatisticsByColumn<kColumns>{statistics} {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      held[i / 2][i % 2] = this->read(statistics.lse, i / 2 * 8 + i % 2);
    }
  }

  ATTNKIT_DEVICE float lse(int, int column) const { return held[column / 8][column % 2]; }
};

template <int kColumns, class Statistics>
ATTNKIT_DEVICE void to_weights(Accumulator<kColumns>& scores, float scale,
                               const Statistics& statistics) {
  scores.for_each([&](float& score, int half, int column) {
    score = fast_exp2(fmaf(score, scale * kLog2E, -statistics.lse(half, column)));
  });
}

/// `d_weights` may be only some of the tile's columns, from `first` on.
template <int kWidth, int kColumns, class Statistics>
ATTNKIT_DEVICE void to_score_gradients(Accumulator<kWidth>& d_weights,
                                       Accumulator<kColumns>& weights, const Statistics& statistics,
                                       int first = 0) {
  d_weights.for_each([&](float& gradient, int half, int offset) {
    const int column = first + offset;
    gradient = weights.at(half, column) * (gradient - statistics.delta(half, column));
  });
}

/// Both of the above under score modifiers. It goes a few columns at a time, as there are no
/// registers for a whole tile of softcap derivatives. The weights come out after dropout.
/// `kAtMostOne` is for scores that may round otherwise than the forward's did, which at huge sizes
/// would overflow the weights.
template <class Element, bool kBiasGradient, bool kAtMostOne = false, int kColumns, Axis kRows,
          class Statistics>
ATTNKIT_DEVICE void to_modified_weights_and_gradients(Accumulator<kColumns>& scores,
                                                      Accumulator<kColumns>& d_weights,
                                                      const ScoreTile<kRows>& tile,
                                                      const Visibility<kColumns>& visible,
                                                      const ScoreModifiers& modifiers,
                                                      const Statistics& statistics) {
  constexpr int kWidth = 16;
#pragma unroll
  for (int first = 0; first < kColumns; first += kWidth) {
    Accumulator<kWidth>& weights = scores.template columns<kWidth>(first);
    Accumulator<kWidth>& gradients = d_weights.template columns<kWidth>(first);
    const ScoreTile<kRows> part = tile.shifted(first);

    Accumulator<kWidth> cap_slopes;
    modify<Element>(weights, cap_slopes, part, modifiers);
    visible.apply(weights, first);
    weights.for_each([&](float& weight, int half, int column) {
      const float exponent = (weight - statistics.lse(half, first + column)) * kLog2E;
      weight = fast_exp2(kAtMostOne && exponent > 0.0F ? 0.0F : exponent);
    });
    Accumulator<kWidth> undropped = weights;
    for_each_dropout_factor<kWidth>(part, modifiers, [&](int half, int column, float factor) {
      weights.at(half, column) *= factor;
    });
    gradients.for_each([&](float& gradient, int half, int column) {
      gradient = weights.at(half, column) * gradient -
                 undropped.at(half, column) * statistics.delta(half, first + column);
    });
    if constexpr (kBiasGradient) add_to_bias_gradient(gradients, part, modifiers.d_bias);
    gradients.for_each(
        [&](float& gradient, int half, int column) { gradient *= cap_slopes.at(half, column); });
  }
}

}  // namespace attnkit::gpu
