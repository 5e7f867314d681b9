// The steps of linear attention on one chunk of tokens, and on a single token.
#pragma once

#include "cpu/simd/exp.h"
#include "cpu/simd/products.h"
#include "cpu/simd/transfer.h"

namespace attnkit::cpu::ATTNKIT_ISA {

/// Products with a triangle go through it in bands of so many rows.
inline constexpr int kBandHeight = 16;

template <class T, Update kUpdate>
using StateProduct = Product<T, kUpdate, Read::kAsStored, /*kLooksAhead=*/true>;

/// Gates above 0 may overflow, which has to show as infinity.
template <class T>
ATTNKIT_INLINE Vec<T> exp_or_infinity(Vec<T> x) {
  constexpr T kOverflow = (ExpConstants<T>::kExponentBias + 1) * T(0.6931471805599453);
  return exp<T>(x > kOverflow ? splat(kOverflow) : x);
}

template <class T>
void exponentiate(PerRow<T>& values, int count) {
  for (int at = 0; at < count; at += kLanes<T>) {
    store(&values.at[at], exp_or_infinity<T>(load(&values.at[at])));
  }
}

template <class T>
void dot_earlier_keys(const Tile<T>* rows, const Tile<T>* keys, int dim, int tokens,
                      Tile<T>& scores) {
  for (int first = 0; first < tokens; first += kBandHeight) {
    const Range band{first, min_of(first + kBandHeight, tokens)};
    Product<T, Update::kAssign>{rows[0], keys[0], scores, band, part_of(dim, 0), band.end}.run();
    for (int part = 1; part < tiles_for(dim); ++part) {
      const Range depth = part_of(dim, part);
      Product<T, Update::kAdd>{rows[part], keys[part], scores, band, depth, band.end}.run();
    }
  }
}

template <class T>
void decay_scores(Tile<T>& scores, int tokens, const Levels<T>& levels) {
  Vec<T> lanes;
  for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = static_cast<T>(lane);
  for (int row = 0; row < tokens; ++row) {
    int key = 0;
    for (; key <= row; key += kLanes<T>) {
      const Vec<T> fall = (levels.high.at[row] - load(&levels.high.at[key])) +
                          (levels.low.at[row] - load(&levels.low.at[key]));
      const Vec<T> weights = load(&scores.at[row][key]) * exp_or_infinity<T>(fall);
      store(&scores.at[row][key], lanes > static_cast<T>(row - key) ? Vec<T>{} : weights);
    }
    for (; key % kBandHeight != 0; key += kLanes<T>) store(&scores.at[row][key], Vec<T>{});
  }
}

template <class T>
void sum_over_earlier_keys(const Tile<T>& weights, const Tile<T>* values, int dim, int tokens,
                           Tile<T>* rows) {
  for (int part = 0; part < tiles_for(dim); ++part) {
    const int width = part_of(dim, part).end;
    for (int first = 0; first < tokens; first += kBandHeight) {
      const Range band{first, min_of(first + kBandHeight, tokens)};
      Product<T, Update::kAdd>{weights, values[part], rows[part], band, {0, band.end}, width}.run();
    }
  }
}

template <class T>
void read_state(const Tile<T>* rows, const StateTiles<T>& state, int tokens, Tile<T>* results,
                Lookahead& ahead) {
  const Range height{0, tokens};
  for (int across = 0; across < tiles_for(state.v_dim); ++across) {
    const int width = part_of(state.v_dim, across).end;
    Tile<T>& sums = results[across];
    for (int down = 0; down < tiles_for(state.dim); ++down) {
      const Tile<T>& part = state.band(down)[across];
      const Range depth = part_of(state.dim, down);
      if (down == 0) {
        StateProduct<T, Update::kAssign>{rows[down], part, sums, height, depth, width, {}, &ahead}
            .run();
      } else {
        StateProduct<T, Update::kAdd>{rows[down], part, sums, height, depth, width, {}, &ahead}
            .run();
      }
    }
  }
}

template <class T>
void write_state(const Tile<T>* keys, const Tile<T>* values, int tokens, T kept,
                 const StateTiles<T>& state, Lookahead& ahead) {
  const PerRow<T> factors = for_every_row(kept);
  for (int across = 0; across < tiles_for(state.v_dim); ++across) {
    const int width = part_of(state.v_dim, across).end;
    for (int down = 0; down < tiles_for(state.dim); ++down) {
      Tile<T>& part = state.band(down)[across];
      const Range height = part_of(state.dim, down), depth{0, tokens};
      using Writing = StateProduct<T, Update::kRescaleAndAdd>;
      Writing{keys[down], values[across], part, height, depth, width, &factors, &ahead}.run();
    }
  }
}

template <class T>
void dot_rows(const Tile<T>* a, const Tile<T>* b, int count, int dim, PerRow<T>& dots) {
  for (int row = 0; row < count; ++row) {
    Vec<T> sums{};
    for (int d = 0; d < dim; d += kLanes<T>) {
      const int part = d / kTileSize, column = d % kTileSize;
      sums += load(&a[part].at[row][column]) * load(&b[part].at[row][column]);
    }
    dots.at[row] = 0;
    for (int lane = 0; lane < kLanes<T>; ++lane) dots.at[row] += sums[lane];
  }
}

template <class T>
void add_scaled_rows(const Tile<T>* terms, int count, int dim, const PerRow<T>& factors,
                     Tile<T>* rows) {
  for (int row = 0; row < count; ++row) {
    for (int d = 0; d < dim; d += kLanes<T>) {
      const int part = d / kTileSize, column = d % kTileSize;
      T* sum = &rows[part].at[row][column];
      store(sum, load(sum) + factors.at[row] * load(&terms[part].at[row][column]));
    }
  }
}

template <class T>
void step_state(const ArrayRows& state, const T* query, const T* key, const Tile<T>* value,
                Retention<T> kept, Tile<T>* out) {
  const RowAccess<T, PlainFormat<T, T>> access(state, {});
  const int count = state.count, length = state.length;
  for (int row = 0; row < count; ++row) {
    const T q = query[row], k = key[row];
    for (int d = 0; d < length; d += kLanes<T>) {
      const unsigned part = unsigned(d) / kTileSize, column = unsigned(d) % kTileSize;
      const Vec<T> old = access.read(row, d);
      const Vec<T> updated =
          kept.high * old + (kept.low * old + k * load(&value[part].at[0][column]));
      access.write(row, d, updated);
      store(&out[part].at[0][column], load(&out[part].at[0][column]) + q * updated);
    }
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
