// The steps of linear attention on one chunk of tokens, and on a single token.
#pragma once

#include "cpu/simd/exp.h"
#include "cpu/simd/products.h"
#include "cpu/simd/transfer.h"

namespace attnkit::cpu::ATTNKIT_ISA {

/// Products with a triangle go through it in bands of so many keys or rows.
inline constexpr int kBandSize = 16;

template <class T, Update kUpdate, Read kReadA>
using StateProduct = Product<T, kUpdate, kReadA, /*kLooksAhead=*/true>;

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
void decays_between(const Levels<T>& levels, int tokens, Tile<T>& decays) {
  for (int row = 0; row < tokens; row += kLanes<T>) {
    const Vec<T> high = load(&levels.high.at[row]), low = load(&levels.low.at[row]);
    for (int key = 0; key < min_of(row + kLanes<T>, tokens); ++key) {
      const Vec<T> fall = (high - levels.high.at[key]) + (low - levels.low.at[key]);
      store(&decays.at[key][row], exp_or_infinity<T>(fall));
    }
  }
}

template <class T>
void weigh_earlier_keys(const Tile<T>* keys, const Tile<T>* columns, int dim, int tokens,
                        const Tile<T>& decays, Tile<T>& weights) {
  for (int first = 0; first < tokens; first += kBandSize) {
    const Range band{first, min_of(first + kBandSize, tokens)};
    dot_keys_within(keys, columns, dim, band, {first, tokens}, weights);
  }
  const Vec<T> lanes = lane_numbers<T>();
  for (int row = 0; row < tokens; row += kLanes<T>) {
    Vec<T> distances = lanes + static_cast<T>(row);
    for (int key = 0; key < min_of(round_up(row + 1, kBandSize), tokens); ++key, distances -= 1) {
      const Vec<T> weight = load(&weights.at[key][row]) * load(&decays.at[key][row]);
      store(&weights.at[key][row], distances < 0 ? Vec<T>{} : weight);
    }
  }
}

template <class T>
void sum_over_earlier_keys(const Tile<T>& weights, const Tile<T>* values, int dim, int tokens,
                           const PerRow<T>& rescale, Tile<T>* columns) {
  for (int first = 0; first < tokens; first += kBandSize) {
    const Range band{first, min_of(first + kBandSize, tokens)};
    sum_over_keys_within(weights, values, dim, {0, band.end}, band, rescale, columns);
  }
}

template <class T, StateSide kSide>
void read_state_from(const StateTiles<T>& state, const Tile<T>* columns, int tokens,
                     Tile<T>* results, Lookahead& ahead) {
  constexpr bool kByKeys = kSide == StateSide::kKeys;
  constexpr Read kRead = kByKeys ? Read::kTransposed : Read::kAsStored;
  const int dim = kByKeys ? state.dim : state.v_dim, result_dim = kByKeys ? state.v_dim : state.dim;
  const Range width{0, tokens};
  for (int to = 0; to < tiles_for(result_dim); ++to) {
    for (int from = 0; from < tiles_for(dim); ++from) {
      const Tile<T>& part = kByKeys ? state.band(from)[to] : state.band(to)[from];
      const Range height = part_of(result_dim, to), depth = part_of(dim, from);
      if (from == 0) {
        StateProduct<T, Update::kAssign, kRead>{part,  columns[from], results[to], height,
                                                depth, width,         {},          &ahead}
            .run();
      } else {
        StateProduct<T, Update::kAdd, kRead>{part,  columns[from], results[to], height,
                                             depth, width,         {},          &ahead}
            .run();
      }
    }
  }
}

template <class T>
void read_state(const StateTiles<T>& state, StateSide side, const Tile<T>* columns, int tokens,
                Tile<T>* results, Lookahead& ahead) {
  const auto read = side == StateSide::kKeys ? read_state_from<T, StateSide::kKeys>
                                             : read_state_from<T, StateSide::kValues>;
  read(state, columns, tokens, results, ahead);
}

template <class T>
void write_state(const Tile<T>* keys, const Tile<T>* values, int tokens, T kept,
                 const StateTiles<T>& state, Lookahead& ahead) {
  using Writing = StateProduct<T, Update::kRescaleAndAdd, Read::kTransposed>;
  const PerRow<T> factors = for_every_row(kept);
  for (int across = 0; across < tiles_for(state.v_dim); ++across) {
    const Range width = part_of(state.v_dim, across);
    for (int down = 0; down < tiles_for(state.dim); ++down) {
      Tile<T>& part = state.band(down)[across];
      const Range height = part_of(state.dim, down), depth{0, tokens};
      Writing{keys[down], values[across], part, height, depth, width, &factors, &ahead}.run();
    }
  }
}

template <class T>
void add_scaled_columns(const Tile<T>* terms, int dim, int rows, const PerRow<T>& factors,
                        Tile<T>* columns) {
  for (int part = 0; part < tiles_for(dim); ++part) {
    for_each_vector<T>({part_of(dim, part), rows}, [&](int d, int row) {
      T* sum = &columns[part].at[d][row];
      store(sum, load(sum) + load(&factors.at[row]) * load(&terms[part].at[d][row]));
    });
  }
}

template <class T>
void step_state(const ArrayRows& state, const T* query, const T* key, const Tile<T>* value,
                Retention<T> kept, Tile<T>* out) {
  const RowAccess<T, PlainFormat<T, T>> access(state, {});
  const int count = state.count, length = state.length;
  const bool forgets = kept.high == 0;  // NaN and infinities too
  for (int row = 0; row < count; ++row) {
    const T q = query[row], k = key[row];
    along_row<T>(0, length, [&](int part, int column) ATTNKIT_INLINE_LAMBDA {
      const int d = part * kTileSize + column;
      const Vec<T> old = forgets ? Vec<T>{} : access.read(row, d);
      const Vec<T> updated =
          kept.high * old + (kept.low * old + k * load(&value[part].at[0][column]));
      access.write(row, d, updated);
      store(&out[part].at[0][column], load(&out[part].at[0][column]) + q * updated);
    });
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
