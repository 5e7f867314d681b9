// Element-wise changes to a tile of scores or weights.
#pragma once

#include "core/attention/dropout.h"
#include "cpu/simd/exp.h"

namespace attnkit::cpu::ATTNKIT_ISA {

template <class T>
void hide(Tile<T>& tile, const Extent& extent, const VisibleKeys& visible, T hidden) {
  for_each_vector<T>(extent, [&](unsigned key, int row) {
    const auto words = load_as<T, std::uint32_t>(&visible.words[key / kKeysPerWord].at[row]);
    const auto seen = __builtin_convertvector(words & 1U << key % kKeysPerWord, Bits<T>);
    store(&tile.at[key][row], seen == 0 ? splat(hidden) : load(&tile.at[key][row]));
  });
}

template <class T>
void softcap(Tile<T>& scores, const Extent& extent, T cap, Tile<T>& slopes) {
  const T inverse = 1 / cap;
  for_each_vector<T>(extent, [&](int key, int row) {
    const Vec<T> ratio = tanh<T>(load(&scores.at[key][row]) * inverse);
    store(&scores.at[key][row], ratio * cap);
    store(&slopes.at[key][row], 1 - ratio * ratio);
  });
}

template <class T>
void alibi(Tile<T>& scores, const Extent& extent, const PerRow<T>& slopes,
           const PerRow<T>& diagonals) {
  for_each_vector<T>(extent, [&](int key, int row) {
    const Vec<T> offset = load(&diagonals.at[row]) - static_cast<T>(key);
    const Vec<T> penalty = load(&slopes.at[row]) * max(offset, -offset);
    store(&scores.at[key][row], load(&scores.at[key][row]) - penalty);
  });
}

template <class T>
void draw_dropout(const DropoutTile& dropout, const RowPlaces& places, const Extent& extent,
                  Tile<T>& factors) {
  const auto [seed, probability, sequence, first_key] = dropout;
  const std::uint32_t threshold = dropout_threshold(probability);
  const auto kept = static_cast<T>(1 / (1 - probability));
  const int rows = round_up(extent.rows, kLanes<T>), end = extent.keys.end;
  for (int key = extent.keys.begin / 16 * 16; key < end; key += 2) {
    if ((key & 8) != 0) continue;
    // The compiler vectorises this loop, Philox included.
    for (int row = 0; row < rows; ++row) {
      const int token = places.token.at[row];
      const DropoutPatch patch =
          DropoutStream(seed, sequence, places.head.at[row]).patch(token, first_key + key);
#pragma GCC unroll 4
      for (int at = 0; at < 4; ++at) {
        const int offset = at / 2 * 8 + at % 2;
        factors.at[key + offset][row] = patch.draw(token, offset) < threshold ? 0 : kept;
      }
    }
  }
}

template <class T>
void scale(Tile<T>& tile, const Extent& extent, T factor) {
  for_each_vector<T>(extent, [&](int key, int row) {
    store(&tile.at[key][row], load(&tile.at[key][row]) * factor);
  });
}

template <class T>
void lower(Tile<T>& tile, const Extent& extent, const PerRow<T>& amounts) {
  for_each_vector<T>(extent, [&](int key, int row) {
    store(&tile.at[key][row], load(&tile.at[key][row]) - load(&amounts.at[row]));
  });
}

template <class T>
void add(Tile<T>& tile, const Extent& extent, const Tile<T>& terms) {
  for_each_vector<T>(extent, [&](int key, int row) {
    store(&tile.at[key][row], load(&tile.at[key][row]) + load(&terms.at[key][row]));
  });
}

template <class T>
void multiply(Tile<T>& tile, const Extent& extent, const Tile<T>& factors) {
  for_each_vector<T>(extent, [&](int key, int row) {
    store(&tile.at[key][row], load(&tile.at[key][row]) * load(&factors.at[key][row]));
  });
}

template <class T>
void add_products(Tile<T>& tile, const Extent& extent, const Tile<T>& a, const Tile<T>& b) {
  for_each_vector<T>(extent, [&](int key, int row) {
    const Vec<T> product = load(&a.at[key][row]) * load(&b.at[key][row]);
    store(&tile.at[key][row], load(&tile.at[key][row]) + product);
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
