// Recomputes a tile of attention weights P from the saved lse, and the gradient of the scores:
//   dS = P * (dP - delta),  where delta = out . d_out - d_lse for each query.
#pragma once

#include "cuda/softmax/modifiers.cuh"
#include "cuda/softmax/statistics.h"

namespace attnkit::gpu {

/// The statistics of a thread's two rows, when rows are queries.
struct StatisticsByRow {
  PerRow row_lse{kInfinity, kInfinity}, row_delta{}, row_max{};

  StatisticsByRow() = default;

  /// The warp's rows start at `first` of the tile.
  template <int kRows>
  ATTNKIT_DEVICE StatisticsByRow(const TileStatistics<kRows>& tile, int first) {
    const int row = first + thread_row();
    row_lse = {tile.lse[row], tile.lse[row + 8]};
    row_delta = {tile.delta[row], tile.delta[row + 8]};
    if (tile.maxima.exist != 0) row_max = {tile.maxima.values[row], tile.maxima.values[row + 8]};
  }

  ATTNKIT_DEVICE bool has_maxima() const { return row_max.of[0] != 0.0F || row_max.of[1] != 0.0F; }
  ATTNKIT_DEVICE float max(int half, int) const { return row_max.of[half]; }
  ATTNKIT_DEVICE float lse(int half, int) const { return row_lse.of[half]; }
  ATTNKIT_DEVICE float delta(int half, int) const { return row_delta.of[half]; }
};

/// The statistics of a thread's columns, when columns are queries.
template <int kColumns>
struct StatisticsByColumn {
  const TileStatistics<kColumns>& tile;
  int first = 0;  ///< the tile's query that column 0 stands for
  int any_huge = tile.maxima.exist;

  ATTNKIT_DEVICE int has_maxima() const { return any_huge; }
  ATTNKIT_DEVICE float max(int, int column) const {
    return read(tile.maxima.values + first, column);
  }
  ATTNKIT_DEVICE float lse(int, int column) const { return read(tile.lse + first, column); }
  ATTNKIT_DEVICE float delta(int, int column) const { return read(tile.delta + first, column); }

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

/// Where an lse is huge, only differences from the maximum are small enough to take the rest of it.
/// `scores` may be only some of the tile's columns, from `first` on.
template <int kColumns, class Statistics>
ATTNKIT_DEVICE void subtract_maxima(Accumulator<kColumns>& scores, const Statistics& statistics,
                                    int first = 0) {
  if (!statistics.has_maxima()) return;
  scores.for_each(
      [&](float& score, int half, int column) { score -= statistics.max(half, first + column); });
}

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

/// All of the above under score modifiers. It goes a few columns at a time, as there are no
/// registers for a whole tile of softcap derivatives. The weights come out after dropout.
template <class Element, bool kBiasGradient, int kColumns, Axis kRows, class Statistics>
ATTNKIT_DEVICE void to_modified_weights_and_gradients(Accumulator<kColumns>& scores,
                                                      Accumulator<kColumns>& d_weights,
                                                      const ScoreTile<kRows>& tile, bool partial,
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
    if (partial | (statistics.has_maxima() != 0)) {
      subtract_maxima(weights, statistics, first);
      visible.apply(weights, first);
    }
    weights.for_each([&](float& weight, int half, int column) {
      weight = fast_exp2((weight - statistics.lse(half, first + column)) * kLog2E);
    });
    Accumulator<kWidth> undropped = weights;
    for_each_draw<kWidth>(part, modifiers, [&](int half, int column, bool dropped) {
      weights.at(half, column) *= dropped ? 0.0F : modifiers.dropout_rescale;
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
