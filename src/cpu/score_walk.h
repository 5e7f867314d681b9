// What the forward and backward passes share: going through the visible tiles of a block of rows
// and computing each one's scores.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>
#include <vector>

#include "cpu/call_kernels.h"
#include "cpu/key_source.h"
#include "cpu/tile_sets.h"
#include "cpu/visibility.h"

namespace attnkit::cpu {

/// One panel against one cell.
template <class T>
struct ScoreTile {
  int panel;  ///< within the block
  int cell;
  Extent extent;
  Tile<T>& scores;             ///< modified, and -inf where hidden
  T scale;                     ///< positive, and yet to be applied to the scores
  const Tile<T>* keys;         ///< if loaded; zeros where no row of the block sees them
  const Tile<T>* values;       ///< likewise
  const Tile<T>* cap_slopes;   ///< null without a softcap
  const Tile<T>* dropout;      ///< factors for the weights; null without dropout
  const VisibleKeys* visible;  ///< null if every row sees the whole cell
};

enum class Pass : std::uint8_t { kForward, kBackward };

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
        work_(allocate<WorkTiles>(1)) {
    // Products that read in place leave the lanes beyond the last row unwritten.
    work_[0].scores = {};
  }

  void start(const RowBlock& block) {
    block_ = block;
    for (int at = 0; at < block.panels; ++at) {
      const Panel& panel = panels_[at].panel = {*block.unit, block.strip.item(block.first + at)};
      panels_[at].survey = {};
      panels_[at].has_hidden_scores = false;
      load_queries(panel, queries_[at]);
      if (!problem_.alibi_slopes) continue;
      for (int row = 0; row < panel.rows; ++row) {
        panels_[at].alibi_slopes.at[row] =
            read_at<T>(*problem_.alibi_slopes, {block.unit->sequence.index, panel.head(row)});
      }
    }
  }

  [[nodiscard]] const Panel& panel(int at) const { return panels_[at].panel; }

  /// Whether any of the panel's tiles so far had one.
  [[nodiscard]] bool has_hidden_scores(int at) const { return panels_[at].has_hidden_scores; }

  /// Calls `visit(tile)` for each tile in `strip` that has a visible score, cell by cell.
  template <class Visit>
  void for_each_tile(Strip strip, Visit visit) {
    const Range cells = cells_in_band(mask_.band, panel(0), panel(block_.panels - 1));
    for (int first = cells.begin; first < cells.end; first = next_survey()) {
      std::uint32_t pending = survey({first, cells.end}, strip);
      while (pending != 0) {
        cell_ = first + std::countr_zero(pending);
        pending &= pending - 1;
        next_cell_ = pending != 0 ? first + std::countr_zero(pending)
                                  : static_cast<int>(strip.item(strip.place_of(cell_) + 1));
        if (!load_cell(cell_ - first)) continue;
        for (int at = 0; at < block_.panels; ++at) {
          if (panels_[at].seen.by_any != 0) visit(score(at));
        }
      }
    }
  }

  /// The cell being visited, in the keys or the values.
  [[nodiscard]] CellInPlace in_place(const KeyArray& array) const {
    return array.in_place(*block_.unit, cell_, seen_, next_cell_);
  }

  /// The same for one of the unit's KV heads, with null rows for the keys that no row sees.
  [[nodiscard]] ArrayRows rows_in(const KeyArray& array, int kv_head) const {
    Unit one_head = *block_.unit;
    one_head.kv_head = kv_head;
    return array.rows(one_head, cell_, seen_);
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

  struct WorkTiles {
    Tile<T> scores, cap_slopes, bias, dropout;
  };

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

  /// Returns whether any row sees a key. Keys that none sees are left out: they may hold NaN.
  bool load_cell(int coverage_bit) {
    seen_ = 0;
    for (PanelState& state : std::span(panels_).first(block_.panels)) {
      if ((state.survey.coverage.any >> coverage_bit & 1) == 0) {
        state.seen = {};
      } else if ((state.survey.coverage.all >> coverage_bit & 1) != 0) {
        state.seen = kWholeCell;
      } else {
        state.seen = find_visible_keys(mask_, state.panel, cell_, state.visible);
      }
      seen_ |= state.seen.by_any;
    }
    const Unit& unit = *block_.unit;
    const bool forward = pass_ == Pass::kForward;
    if (seen_ != 0 && !(forward && unit.in_place)) {
      const auto load = kernels_.of(unit).load_keys;
      load(source_.k.rows(unit, cell_, seen_), forward ? KeyUse::kDots : KeyUse::kBoth, keys_[0]);
      load(source_.v.rows(unit, cell_, seen_), forward ? KeyUse::kSums : KeyUse::kDots, values_[0]);
    }
    return seen_ != 0;
  }

  ScoreTile<T> score(int at) {
    WorkTiles& work = work_[0];
    const SeenKeys& seen = panels_[at].seen;
    const int cell = cell_;
    const Extent extent{seen.keys, panel(at).rows};
    ScoreTile<T> tile{at,       cell,       extent,  work.scores, scale_,
                      keys_[0], values_[0], nullptr, nullptr,     nullptr};
    if (block_.unit->in_place) {
      kernels_.dot_keys_in_place(in_place(source_.k), queries_[at], tile.scores);
    } else {
      kernels_.tiled.dot_keys(tile.keys, queries_[at], problem_.qk_dim(), extent, tile.scores);
    }
    const bool modified = problem_.softcap != 0 || problem_.alibi_slopes || problem_.bias;
    if (scale_ != 1 && (modified || !(scale_ > 0))) {
      kernels_.scale(tile.scores, extent, std::exchange(tile.scale, 1));
    }
    if (problem_.softcap != 0) {
      kernels_.softcap(tile.scores, extent, softcap(), work.cap_slopes);
      tile.cap_slopes = &work.cap_slopes;
    }
    if (problem_.alibi_slopes) {
      kernels_.alibi(tile.scores, extent, panels_[at].alibi_slopes, diagonals(panel(at), cell));
    }
    if (problem_.bias) {
      kernels_.load_columns(panel(at).scores_in(*problem_.bias, cell, seen.keys.end), 1,
                            &work.bias);
      kernels_.add(tile.scores, extent, work.bias);
    }
    if (!seen.by_all) {
      kernels_.hide(tile.scores, extent, panels_[at].visible, -std::numeric_limits<T>::infinity());
    }
    // A matrix unit also multiplies keys beyond the extent.
    if (!seen.by_all || seen.keys.size() < kTileSize) {
      tile.visible = &panels_[at].visible;
      panels_[at].has_hidden_scores = true;
    }
    if (problem_.dropout.probability != 0) {
      kernels_.draw_dropout(dropout_of(cell), panel(at).places, extent, work.dropout);
      tile.dropout = &work.dropout;
    }
    return tile;
  }

  /// Beyond these bounds the cap or its inverse would leave fp32's range, to no other effect.
  [[nodiscard]] T softcap() const {
    return static_cast<T>(std::clamp(problem_.softcap, 1e-30, 1e30));
  }

  [[nodiscard]] PerRow<T> diagonals(const Panel& panel, int cell) const {
    PerRow<T> keys{};
    for (int row = 0; row < panel.rows; ++row) {
      keys.at[row] =
          static_cast<T>(block_.unit->sequence.position(panel.token(row)) - cell * kTileSize);
    }
    return keys;
  }

  [[nodiscard]] DropoutTile dropout_of(int cell) const {
    const auto& [probability, seed, offset] = problem_.dropout;
    return {seed + (offset != nullptr ? static_cast<std::uint64_t>(*offset) : 0), probability,
            block_.unit->sequence.index, cell * kTileSize};
  }

  const AttentionProblem& problem_;
  const KeySource& source_;
  const MaskProgram& mask_;
  const CallKernels<T>& kernels_;
  Pass pass_;
  RowBlock block_;
  T scale_ = 1;  ///< the part of the scale that is not in the queries
  int cell_ = 0, next_cell_ = 0;
  std::uint64_t seen_ = 0;  ///< the keys of the cell that any row of the block sees
  std::vector<PanelState> panels_;
  TileSets<T> queries_;  ///< as rows for a unit read in place, else as columns
  TileSets<T> keys_, values_;
  Buffer<WorkTiles> work_;
};

}  // namespace attnkit::cpu
