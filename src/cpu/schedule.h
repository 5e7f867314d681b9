// Cuts a call into tasks that keep every worker busy.
//
// A unit is one KV head of one sequence. Its rows are the queries of every head in the group, token
// by token, so the group shares each read of K and V. Rows come in panels and keys in cells of 64.
// Where each KV head has few rows, a unit may hold several heads, one after another in one panel.
// Where keys are gathered, a panel holds only heads of one token that see the same keys.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/attention/problem.h"
#include "cpu/tile.h"

namespace attnkit::cpu {

/// How a call with selections lists its keys; see gather.h.
struct Gathering {
  int heads_per_list = 0;  ///< 0 if it takes whole cells instead
  int most_keys = 0;       ///< in one list

  explicit operator bool() const { return heads_per_list > 0; }
};

struct Unit {
  Sequence sequence;
  int batch = 0;    ///< the sequence's place on the arrays' batch axis
  int kv_head = 0;  ///< the first
  int kv_heads = 1;
  int group = 1;
  int heads_per_list = 0;    ///< as in `Gathering`
  bool in_place = false;     ///< whether keys and values are read without being copied to tiles
  int keys_in_band = 0;      ///< about how many a panel meets
  double multiply_adds = 0;  ///< an estimate, for the forward pass

  [[nodiscard]] std::int64_t rows_per_head() const { return std::int64_t{sequence.q_len} * group; }
  [[nodiscard]] std::int64_t rows() const { return rows_per_head() * kv_heads; }
  [[nodiscard]] bool gathers() const { return heads_per_list > 0; }
  [[nodiscard]] std::int64_t panels() const {
    if (gathers()) return rows() / heads_per_list * tiles_for(heads_per_list);
    return ceil_div(rows(), kTileSize);
  }
  [[nodiscard]] int cells() const { return tiles_for(sequence.k_len); }
};

/// Largest first. A unit holds at most `max_kv_heads`.
std::vector<Unit> units_of(const AttentionProblem& problem, std::span<const Sequence> sequences,
                           const Gathering& gathering, int max_kv_heads);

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

inline constexpr int kMaxBlockPanels = 16;

/// The panels from the `first`th of a strip on, which meet each cell of keys together.
struct RowBlock {
  const Unit* unit = nullptr;
  Strip strip;
  std::int64_t first = 0;
  int panels = 0;
};

/// How many panels a block may have when each keeps `panel_bytes` in use.
int panels_per_block(std::span<const Unit> units, std::size_t panel_bytes);

struct ForwardTask {
  RowBlock block;
  Strip keys;
};

struct ForwardSchedule {
  /// Within a unit the last block comes first, since under a causal mask it is the longest.
  std::vector<ForwardTask> tasks;
  int max_panels = 1;
  /// For each sequence. Above 1 when it has too few rows to go round.
  std::vector<int> key_strips;
};

/// What decides how many strips a sequence's keys are cut into, and so how its sums round.
enum class Splitting : std::uint8_t { kByTotalWork, kByOwnLength };

ForwardSchedule schedule_forward(std::span<const Unit> units, int sequences, int max_panels,
                                 int workers, Splitting splitting);

/// A strip of a unit's rows against a strip of its keys.
struct BackwardTask {
  const Unit* unit = nullptr;
  Strip rows, keys;
};

/// A unit's tasks are adjacent and ordered by row strip, then key strip.
std::vector<BackwardTask> schedule_backward(std::span<const Unit> units, bool may_cut_rows,
                                            int workers);

}  // namespace attnkit::cpu
