// Finds a panel of query rows, or a cell of keys, in the caller's arrays.
#pragma once

#include <algorithm>

#include "cpu/arrays.h"
#include "cpu/schedule.h"

namespace attnkit::cpu {

struct Panel {
  const Unit* unit = nullptr;
  int rows = 0;
  RowPlaces places{};

  Panel() = default;

  Panel(const Unit& of, std::int64_t index) : unit(&of) {
    // Each run of rows starts a panel of its own.
    const std::int64_t run = of.gathers() ? of.heads_per_list : of.rows();
    const std::int64_t panels = ceil_div(run, kTileSize), within = index % panels * kTileSize;
    const std::int64_t first = index / panels * run + within;
    rows = static_cast<int>(std::min<std::int64_t>(kTileSize, run - within));
    auto token = static_cast<int>(first / of.group), member = static_cast<int>(first % of.group);
    for (int row = 0, kv_head = of.kv_head; row < rows; ++row) {
      places.token.at[row] = token;
      places.head.at[row] = kv_head * of.group + member;
      if (++member == of.group) member = 0, ++token;
      if (token == of.sequence.q_len) token = 0, ++kv_head;
    }
  }

  [[nodiscard]] int token(int row) const { return places.token.at[row]; }
  [[nodiscard]] int head(int row) const { return places.head.at[row]; }
  [[nodiscard]] int kv_head(int row) const { return head(row) / unit->group; }

  /// In an array [batch, seq, heads, ...].
  [[nodiscard]] Index index_of(int row) const {
    return {unit->batch, unit->sequence.q_begin + token(row), head(row), 0};
  }

  [[nodiscard]] ArrayRows rows_in(const TensorView& array) const {
    return rows_at(array, rows, array.shape[3], [&](int row) { return index_of(row); });
  }

  /// In an array [sequences, heads, rows, keys].
  [[nodiscard]] Index score_index_of(int row, int key) const {
    return {unit->sequence.index, head(row), token(row), key};
  }

  /// So many keys from `first_key` on, in such an array.
  [[nodiscard]] ArrayRows scores_in(const TensorView& array, int first_key, int keys) const {
    return rows_at(array, rows, keys, [&](int row) { return score_index_of(row, first_key); });
  }
};

/// In an array [batch, seq, kv heads, dim].
inline ArrayRows cell_in(const TensorView& array, const Unit& unit, int cell) {
  const int first = cell * kTileSize;
  return rows_at(array, std::min(kTileSize, unit.sequence.k_len - first), array.shape[3],
                 [&](int key) {
                   return Index{unit.batch, unit.sequence.k_begin + first + key, unit.kv_head, 0};
                 });
}

}  // namespace attnkit::cpu
