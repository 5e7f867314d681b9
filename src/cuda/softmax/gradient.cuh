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

  /// From a table with tiles of `kRows`.
  template <int kRows>
  ATTNKIT_DEVICE static StatisticsByRow of(const StatisticsTable& table,
                                           const ScoreTile<Axis::kQueries>& tile) {
    if (tile.first_row >= tile.sequence.q_len) return {};
    return {table.tile<kRows>(table.index_of(tile.sequence, tile.head, tile.first_row)),
            tile.first_row % kRows};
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
    return value_of_column(tile.maxima.values + first, column);
  }
  ATTNKIT_DEVICE float lse(int, int column) const {
    return value_of_column(tile.lse + first, column);
  }
  ATTNKIT_DEVICE float delta(int, int column) const {
    return value_of_column(tile.delta + first, column);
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
      held[i / 2][i % 2] = value_of_column(statistics.lse, i / 2 * 8 + i % 2);
    }
  }

  ATTNKIT_DEVICE float lse(int, int column) const { return held[column / 8][column % 2]; }
};

/// Where an lse is huge, only differences from the maximum are small enough to take the rest of it.
/// Here and below, `scores` may be only some of the tile's columns, from `first` on.
template <int kColumns, class Statistics>
ATTNKIT_DEVICE void subtract_maxima(Accumulator<kColumns>& scores, const Statistics& statistics,
                                    int first = 0) {
  if (!statistics.has_maxima()) return;
  scores.for_each(
      [&](float& score, int half, int column) { score -= statistics.max(half, first + column); });
}

/// P = exp(unit * scores - lse), for an lse in base 2.
template <int kColumns, class Statistics>
ATTNKIT_DEVICE void to_weights(Accumulator<kColumns>& scores, float unit,
                               const Statistics& statistics, int first = 0) {
  scores.for_each([&](float& score, int half, int column) {
    score = fast_exp2(fmaf(score, unit * kLog2E, -statistics.lse(half, first + column)));
  });
}

/// dS = P (dP - delta)
template <int kColumns, class Statistics>
ATTNKIT_DEVICE void to_score_gradients(Accumulator<kColumns>& d_weights,
                                       Accumulator<kColumns>& weights, const Statistics& statistics,
                                       int first = 0) {
  d_weights.for_each([&](float& gradient, int half, int column) {
    gradient = weights.at(half, column) * (gradient - statistics.delta(half, first + column));
  });
}

/// The same, if need be through dropout. That also clears the dropped weights, and leaves their
/// factor to the caller.
template <int kColumns, class Statistics, Axis kRows, class Modifiers>
ATTNKIT_DEVICE void to_logit_gradients(Accumulator<kColumns>& d_weights,
                                       Accumulator<kColumns>& weights, const Statistics& statistics,
                                       int first, const ScoreTile<kRows>& tile,
                                       const Modifiers& modifiers) {
  if (!modifiers.has(Features::kDropout)) {
    return to_score_gradients(d_weights, weights, statistics, first);
  }
  modifiers.template for_each_draw<kColumns>(tile, [&](int half, int column, bool dropped) {
    float &weight = weights.at(half, column), &gradient = d_weights.at(half, column);
    gradient = weight * fmaf(dropped ? 0.0F : gradient, modifiers.dropout_rescale(),
                             -statistics.delta(half, first + column));
    if (dropped) weight = 0.0F;
  });
}

}  // namespace attnkit::gpu
