// What the forward pass and its derivatives share: going through the visible tiles of a block of
// rows and computing each one's scores.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/call_kernels.h"
#include "cpu/gather.h"
#include "cpu/scaled_rows.h"
#include "cpu/score_modifiers.h"
#include "cpu/tile_sets.h"
#include "cpu/visibility.h"

namespace attnkit::cpu {

/// One panel against one cell, or against some gathered keys.
template <class T>
struct ScoreTile {
  int panel;  ///< within the block
  const KeyList& list;
  Extent extent;
  Tile<T>& scores;               ///< modified, and -inf where hidden
  T scale;                       ///< positive, and yet to be applied to the scores
  const Tile<T>* keys;           ///< if loaded; zeros where no row of the block sees them
  const Tile<T>* values;         ///< likewise
  const Tile<T>* cap_slopes{};   ///< null without a softcap
  const Tile<T>* dropout{};      ///< factors for the weights; null without dropout
  const VisibleKeys* visible{};  ///< null if every row sees the whole cell
  Tile<T>* cap_bends;            ///< see `ScoreModifiers`; null but in the second derivatives
  bool has_new_keys;             ///< whether this is the first panel to meet them
};

/// For the last two, the walk loads only what the scores need.
enum class Pass : std::uint8_t { kForward, kBackward, kJvp, kHvp };

/// One worker's state. Only the constructor allocates.
template <class T>
class ScoreWalk {
 public:
  ScoreWalk(const AttentionProblem& problem, const KeySource& source, const MaskProgram& mask,
            const CallKernels<T>& kernels, Pass pass, int max_panels)
      : problem_(problem),
        source_(source),
        mask_(mask),
        kernels_(kernels),
        pass_(pass),
        panels_(max_panels),
        queries_(max_panels, problem.qk_dim()),
        keys_(1, problem.qk_dim()),
        values_(1, problem.v_dim()),
        values_in_keys_(starts_rows_of(source.v.view(), source.k.view()) &&
                        problem.v_dim() % kTileSize == 0),
        scores_(1, kTileSize),
        modifiers_(problem, kernels, pass == Pass::kHvp),
        lister_(source.gathering) {
    // Products that read in place leave the lanes beyond the last row unwritten.
    scores_.clear(0, 1);
    if (source.scaled_rows) widened_.emplace(kernels);
  }

  void start(const RowBlock& block) {
    block_ = block;
    for (int at = 0; at < block.panels; ++at) {
      const Panel& panel = panels_[at].panel = {*block.unit, block.strip.item(block.first + at)};
      panels_[at].survey = {};
      panels_[at].has_hidden_scores = false;
      load_queries(panel, queries_[at]);
      if (problem_.alibi_slopes) panels_[at].alibi_slopes = modifiers_.alibi_slopes(panel);
    }
  }

  [[nodiscard]] const Panel& panel(int at) const { return panels_[at].panel; }

  /// Whether any of the panel's tiles so far had one.
  [[nodiscard]] bool has_hidden_scores(int at) const { return panels_[at].has_hidden_scores; }

  /// Calls `visit(tile)` for each tile in `strip` that has a visible score.
  template <class Visit>
  void for_each_tile(Strip strip, Visit visit) {
    if (!block_.unit->gathers()) return walk_cells(strip, visit);
    for (Range sharing; sharing.end < block_.panels;) {
      sharing = panels_sharing_list(sharing.end);
      walk_list(sharing, strip, visit);
    }
  }

  /// The tile being visited, in the keys or the values.
  [[nodiscard]] CellInPlace in_place(const KeyArray& array) const {
    return readable(array.in_place(*block_.unit, tile_));
  }

  /// The same for one of the unit's KV heads, with null rows for the keys that no row sees.
  [[nodiscard]] ArrayRows rows_in(const KeyArray& array, int kv_head) const {
    Unit one_head = *block_.unit;
    one_head.kv_head = kv_head;
    return readable(array.rows(one_head, tile_));
  }

 private:
  struct PanelState {
    Panel panel;
    PerRow<T> alibi_slopes{};
    Survey survey;
    bool has_hidden_scores = false;
    SeenKeys seen;
    VisibleKeys visible{};
  };

  template <class Visit>
  void walk_cells(Strip strip, Visit& visit) {
    const Range cells = cells_in_band(mask_.band, panel(0), panel(block_.panels - 1));
    for (int first = cells.begin; first < cells.end; first = next_survey()) {
      std::uint32_t pending = survey({first, cells.end}, strip);
      while (pending != 0) {
        const int cell = first + std::countr_zero(pending);
        pending &= pending - 1;
        const std::int64_t next =
            pending != 0 ? first + std::countr_zero(pending) : strip.item(strip.place_of(cell) + 1);
        tile_ = {keys_of(cell), seen_keys(cell, cell - first), keys_of(next)};
        if (tile_.seen == 0) continue;
        load_tile();
        for (int at = 0; at < block_.panels; ++at) {
          if (panels_[at].seen.by_any != 0) visit(score(at));
        }
      }
    }
  }

  template <class Visit>
  void walk_list(Range panels, Strip strip, Visit& visit) {
    const Panel& first = panel(panels.begin);
    const std::span<const int> list =
        lister_.visible_keys({mask_, block_.unit->sequence, first.head(0), first.token(0)}, strip);
    const auto keys_from = [&](int place) {
      return KeyList{0, static_cast<int>(list.size()) - place, list.data() + place}.at_most(
          kTileSize);
    };
    for (KeyList keys = keys_from(0); keys.count > 0; keys = tile_.next) {
      tile_ = {keys, ~std::uint64_t{0} >> (kTileSize - keys.count),
               keys_from(static_cast<int>(keys.listed - list.data()) + keys.count)};
      load_tile();
      for (int at = panels.begin; at < panels.end; ++at) {
        panels_[at].seen = {tile_.seen, {0, keys.count}, true};
        visit(score(at));
      }
    }
  }

  [[nodiscard]] Range panels_sharing_list(int first) const {
    const auto list_of = [&](int at) {
      return std::pair(panel(at).token(0), panel(at).head(0) / block_.unit->heads_per_list);
    };
    int end = first + 1;
    while (end < block_.panels && list_of(end) == list_of(first)) ++end;
    return {first, end};
  }

  [[nodiscard]] KeyList keys_of(std::int64_t cell) const {
    const int first = clamp_index(cell * kTileSize, block_.unit->sequence.k_len);
    return KeyList{first, block_.unit->sequence.k_len - first}.at_most(kTileSize);
  }

  template <class Rows>
  [[nodiscard]] Rows readable(const Rows& stored) const {
    return widened_ ? widened_->in_place_of(stored) : stored;
  }

  /// A cache's scale for its keys goes into the queries.
  void load_queries(const Panel& panel, Tile<T>* queries) {
    const auto factor_of = [&](int row) {
      return static_cast<T>(problem_.scale * source_.k.scale(panel.kv_head(row)));
    };
    const ArrayRows rows = panel.rows_in(problem_.q);
    if (!block_.unit->in_place) {
      scale_ = kernels_.tiled.load_dotted(rows, factor_of(0), queries);
      return;
    }
    scale_ = 1;
    PerRow<T> factors;
    for (int row = 0; row < panel.rows; ++row) factors.at[row] = factor_of(row);
    kernels_.load_rows(rows, 1, queries);
    kernels_.scale_rows(queries, panel.rows, rows.length, factors);
  }

  /// Returns which of the first 32 `cells` are the strip's, and may be seen by some panel.
  std::uint32_t survey(Range cells, Strip strip) {
    std::uint32_t any = 0;
    for (PanelState& state : std::span(panels_).first(block_.panels)) {
      state.survey.advance(mask_, state.panel, cells);
      any |= state.survey.coverage.any;
    }
    for (int bit = 0; strip.count > 1 && bit < kCellsPerCoverage; ++bit) {
      if (!strip.owns(cells.begin + bit)) any &= ~(1U << bit);
    }
    return any;
  }

  [[nodiscard]] int next_survey() const {
    int cell = kMaxLength;
    for (int at = 0; at < block_.panels; ++at) cell = std::min(cell, panels_[at].survey.next_cell);
    return cell;
  }

  /// Those that any row of the block sees. The others are left out: they may hold NaN.
  std::uint64_t seen_keys(int cell, int coverage_bit) {
    std::uint64_t seen = 0;
    for (PanelState& state : std::span(panels_).first(block_.panels)) {
      if ((state.survey.coverage.any >> coverage_bit & 1) == 0) {
        state.seen = {};
      } else if ((state.survey.coverage.all >> coverage_bit & 1) != 0) {
        state.seen = kWholeCell;
      } else {
        state.seen = find_visible_keys(mask_, state.panel, cell, state.visible);
      }
      seen |= state.seen.by_any;
    }
    return seen;
  }

  void load_tile() {
    const Unit& unit = *block_.unit;
    if (widened_) widened_->fill(source_.k.rows(unit, tile_));
    has_new_keys_ = true;
    if (unit.in_place && pass_ != Pass::kBackward) return;
    const auto load = [&](const KeyArray& array, KeyUse use, Tile<T>* tiles) {
      kernels_.of(unit).load_keys(readable(array.rows(unit, tile_)), use, tiles);
    };
    if (pass_ == Pass::kJvp || pass_ == Pass::kHvp) return load(source_.k, KeyUse::kDots, keys_[0]);
    const bool forward = pass_ == Pass::kForward;
    load(source_.k, forward && !values_in_keys_ ? KeyUse::kDots : KeyUse::kBoth, keys_[0]);
    if (!values_in_keys_) load(source_.v, forward ? KeyUse::kSums : KeyUse::kDots, values_[0]);
  }

  ScoreTile<T> score(int at) {
    PanelState& state = panels_[at];
    const SeenKeys& seen = state.seen;
    const Extent extent{seen.keys, state.panel.rows};
    ScoreTile<T> tile{.panel = at,
                      .list = tile_.keys,
                      .extent = extent,
                      .scores = *scores_[0],
                      .scale = scale_,
                      .keys = keys_[0],
                      .values = values_in_keys_ ? keys_[0] : values_[0],
                      .cap_bends = modifiers_.cap_bends(),
                      .has_new_keys = std::exchange(has_new_keys_, false)};
    if (block_.unit->in_place) {
      kernels_.dot_keys_in_place(in_place(source_.k), queries_[at], tile.scores);
    } else {
      kernels_.tiled.dot_keys(tile.keys, queries_[at], problem_.qk_dim(), extent, tile.scores);
    }
    if (scale_ != 1 && (modifiers_.change_scores() || !(scale_ > 0))) {
      kernels_.scale(tile.scores, extent, std::exchange(tile.scale, 1));
    }
    tile.cap_slopes =
        modifiers_.apply(state.panel, state.alibi_slopes, tile.list, extent, tile.scores);
    if (!seen.by_all) {
      kernels_.hide(tile.scores, extent, state.visible, -std::numeric_limits<T>::infinity());
    }
    // A matrix unit also multiplies keys beyond the extent. After gathered ones, those are zeros.
    if (!block_.unit->gathers() && (!seen.by_all || seen.keys.size() < kTileSize)) {
      tile.visible = &state.visible;
      state.has_hidden_scores = true;
    }
    tile.dropout = modifiers_.dropout(state.panel, tile.list, extent);
    return tile;
  }

  const AttentionProblem& problem_;
  const KeySource& source_;
  const MaskProgram& mask_;
  const CallKernels<T>& kernels_;
  Pass pass_;
  RowBlock block_;
  T scale_ = 1;  ///< the part of the scale that is not in the queries
  TileKeys tile_;
  bool has_new_keys_ = false;
  std::vector<PanelState> panels_;
  TileSets<T> queries_;  ///< as rows for a unit read in place, else as columns
  TileSets<T> keys_, values_;
  bool values_in_keys_;  ///< whether the first tiles of `keys_` serve for both
  TileSets<T> scores_;
  ScoreModifiers<T> modifiers_;
  KeyLister lister_;
  std::optional<WidenedRows<T>> widened_;
};

}  // namespace attnkit::cpu
