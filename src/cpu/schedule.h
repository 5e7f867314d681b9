// Cuts a call into tasks that keep every worker busy.
//
// A unit is one KV head of one sequence. Its rows are the queries of every head in the group, token
// by token, so the group shares each read of K and V. Rows come in panels and keys in cells of 64.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/problem.h"
#include "cpu/tile.h"

namespace attnkit::cpu {

struct Unit {
  Sequence sequence;
  int batch = 0;  ///< the sequence's place on the arrays' batch axis
  int kv_head = 0;
  int group = 1;
  double multiply_adds = 0;  ///< an estimate, for the forward pass

  [[nodiscard]] std::int64_t rows() const { return std::int64_t{sequence.q_len} * group; }
  [[nodiscard]] std::int64_t panels() const { return ceil_div(rows(), kTileSize); }
  [[nodiscard]] int cells() const { return tiles_for(sequence.k_len); }
};

/// Largest first.
std::vector<Unit> units_of(const AttentionProblem& problem);

double multiply_adds_of(std::span<const Unit> units);

/// One of `count` shares of a run of panels or cells. They are dealt to and fro, as in
/// 0 1 2 2 1 0 0 1 2, which gives each share the same part of a causal triangle or of a window.
struct Strip {
  int index = 0, count = 1;

  /// The nth item of this share.
  [[nodiscard]] std::int64_t item(std::int64_t n) const {
    return n * count + (n % 2 == 0 ? index : count - 1 - index);
  }
  /// The inverse of `item`.
  [[nodiscard]] std::int64_t place_of(std::int64_t at) const { return at / count; }
  [[nodiscard]] bool owns(std::int64_t at) const { return item(place_of(at)) == at; }
  /// How many of the first `total` items are in this share.
  [[nodiscard]] std::int64_t size(std::int64_t total) const {
    return place_of(total) + (item(place_of(total)) < total ? 1 : 0);
  }
};

/// The panels from the `first`th of a strip on, which meet each cell of keys together.
struct RowBlock {
  const Unit* unit = nullptr;
  Strip strip;
  std::int64_t first = 0;
  int panels = 0;
};

/// How many panels a block may have when each keeps `panel_bytes` in use.
int panels_per_block(std::span<const Unit> units, std::size_t panel_bytes);

struct ForwardSchedule {
  /// Within a unit the last comes first, since under a causal mask it is the longest.
  std::vector<RowBlock> blocks;
  int max_panels = 1;
  /// Above 1 when there are too few rows to go round: each block then runs once for each strip.
  int key_strips = 1;
};

ForwardSchedule schedule_forward(std::span<const Unit> units, int max_panels, int workers);

/// A strip of a unit's rows against a strip of its keys.
struct BackwardTask {
  const Unit* unit = nullptr;
  Strip rows, keys;
};

/// A unit's tasks are adjacent and ordered by row strip, then key strip.
std::vector<BackwardTask> schedule_backward(std::span<const Unit> units, bool may_cut_rows,
                                            int workers);

}  // namespace attnkit::cpu
