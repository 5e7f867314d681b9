// What the forward and backward passes share: going through the visible tiles of a block of rows
// and computing each one's scores.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/visibility.h"

namespace attnkit::cpu {

/// So many sets of tiles, each holding 64 rows or columns of length `dim`.
template <class T>
class TileSets {
 public:
  TileSets(std::int64_t sets, int dim)
      : set_size_(tiles_for(dim)), tiles_(allocate<Tile<T>>(sets * set_size_)) {}

  Tile<T>* operator[](std::int64_t set) const { return tiles_.get() + set * set_size_; }

  void clear(std::int64_t first, std::int64_t count) const {
    std::memset((*this)[first], 0, count * set_size_ * sizeof(Tile<T>));
  }

 private:
  int set_size_;
  Buffer<Tile<T>> tiles_;
};

/// One panel against one cell.
template <class T>
struct ScoreTile {
  int panel;  ///< within the block
  int cell;
  Extent extent;
  Tile<T>& scores;            ///< modified, and -inf where hidden
  const Tile<T>* keys;        ///< as rows
  const Tile<T>* values;      ///< as rows
  const Tile<T>* cap_slopes;  ///< null without a softcap
  const Tile<T>* dropout;     ///< factors for the weights; null without dropout
};

/// One worker's state. Only the constructor allocates.
template <class T>
class ScoreWalk {
 public:
  ScoreWalk(const AttentionProblem& problem, const MaskProgram& mask, const TileKernels<T>& kernels,
            int max_panels)
      : problem_(problem),
        mask_(mask),
        kernels_(kernels),
        panels_(max_panels),
        queries_(max_panels, problem.qk_dim()),
        keys_(1, problem.qk_dim()),
        values_(1, problem.v_dim()),
        work_(allocate<WorkTiles>(1)) {}

  void start(const RowBlock& block) {
    block_ = block;
    for (int at = 0; at < block.panels; ++at) {
      const Panel& panel = panels_[at].panel = {*block.unit, block.strip.item(block.first + at)};
      kernels_.load_columns(panel.rows_in(problem_.q), static_cast<T>(problem_.scale),
                            queries_[at]);
      if (!problem_.alibi_slopes) continue;
      for (int row = 0; row < panel.rows; ++row) {
        panels_[at].alibi_slopes.at[row] =
            read_at<T>(*problem_.alibi_slopes, {block.unit->sequence.index, panel.head(row)});
      }
    }
  }

  [[nodiscard]] const Panel& panel(int at) const { return panels_[at].panel; }

  /// Calls `visit(tile)` for each tile in `strip` that has a visible score, cell by cell.
  template <class Visit>
  void for_each_tile(Strip strip, Visit visit) {
    const Range cells = cells_in_band(mask_.band, panel(0), panel(block_.panels - 1));
    for (int first = cells.begin; first < cells.end; first += kCellsPerCoverage) {
      for (std::uint32_t pending = survey(first); pending != 0; pending &= pending - 1) {
        const int bit = std::countr_zero(pending), cell = first + bit;
        if (!strip.owns(cell)) continue;
        kernels_.load_rows(cell_in(problem_.k, *block_.unit, cell), 1, keys_[0]);
        kernels_.load_rows(cell_in(problem_.v, *block_.unit, cell), 1, values_[0]);
        for (int at = 0; at < block_.panels; ++at) {
          const auto [any, all] = panels_[at].coverage;
          if ((any >> bit & 1) == 0) continue;
          const SeenKeys seen = (all >> bit & 1) != 0
                                    ? SeenKeys{{0, kTileSize}, true}
                                    : find_visible_keys(mask_, panel(at), cell, visible_);
          if (seen.keys.size() > 0) visit(score(at, cell, seen));
        }
      }
    }
  }

 private:
  struct PanelState {
    Panel panel;
    PerRow<T> alibi_slopes{};
    Coverage coverage;
  };

  struct WorkTiles {
    Tile<T> scores, cap_slopes, bias, dropout;
  };

  /// Returns the cells that any panel may see.
  std::uint32_t survey(int first_cell) {
    std::uint32_t any = 0;
    for (int at = 0; at < block_.panels; ++at) {
      panels_[at].coverage = coverage_of(mask_, panel(at), first_cell);
      any |= panels_[at].coverage.any;
    }
    return any;
  }

  ScoreTile<T> score(int at, int cell, SeenKeys seen) {
    WorkTiles& work = work_[0];
    const Extent extent{seen.keys, panel(at).rows};
    ScoreTile<T> tile{at, cell, extent, work.scores, keys_[0], values_[0], nullptr, nullptr};
    kernels_.dot_keys(tile.keys, queries_[at], problem_.qk_dim(), extent, tile.scores);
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
    if (!seen.by_all) kernels_.hide(tile.scores, extent, visible_);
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

  VisibleKeys visible_{};
  const AttentionProblem& problem_;
  const MaskProgram& mask_;
  const TileKernels<T>& kernels_;
  RowBlock block_;
  std::vector<PanelState> panels_;
  TileSets<T> queries_;  ///< scaled, as columns
  TileSets<T> keys_, values_;
  Buffer<WorkTiles> work_;
};

}  // namespace attnkit::cpu
