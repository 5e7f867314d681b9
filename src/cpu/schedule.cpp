#include "cpu/schedule.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

#include "core/sequences.h"

namespace attnkit::cpu {
namespace {

/// Loading a cell of keys and values takes about as long as this many rows' products with it.
constexpr int kLoadCostInRows = 16;
/// Larger blocks load K and V less often, until their own tiles no longer stay in the L2 cache.
constexpr std::size_t kBlockBytes = 512 << 10;
constexpr int kMinBlockPanels = 4, kMaxBlockPanels = 16;
/// With this many blocks each, workers finish close together even under a causal mask.
constexpr int kBlocksPerWorker = 4;
constexpr double kGoodUtilisation = 0.85;

/// Into how many pieces to cut each of `tasks` equal tasks so that they fill the workers' rounds.
int pieces_to_fill(double tasks, int workers) {
  for (int pieces = std::max(static_cast<int>(workers / tasks), 1); pieces < workers; ++pieces) {
    const double rounds = tasks * pieces / workers;
    if (rounds >= kGoodUtilisation * std::ceil(rounds)) return pieces;
  }
  return workers;
}

struct Grid {
  int row_strips = 1, key_strips = 1;
};

/// Each key strip keeps its own dq and each row strip its own dk and dv: the least of that wins.
Grid grid_of(const Unit& unit, int pieces, bool may_cut_rows) {
  const std::int64_t max_row_strips = may_cut_rows ? unit.panels() : 1;
  const auto memory = [&](Grid grid) {
    return grid.key_strips * unit.panels() + std::int64_t{grid.row_strips} * 2 * unit.cells();
  };
  for (; pieces > 1; --pieces) {
    std::optional<Grid> best;
    for (int row_strips = 1; row_strips <= pieces && row_strips <= max_row_strips; ++row_strips) {
      const Grid grid{row_strips, pieces / row_strips};
      if (pieces % row_strips != 0 || grid.key_strips > unit.cells()) continue;
      if (!best || memory(grid) < memory(*best)) best = grid;
    }
    if (best) return *best;
  }
  return {};
}

}  // namespace

std::vector<Unit> units_of(const AttentionProblem& problem) {
  const Sequences sequences = sequences_of(problem);
  const int band_width = std::max(problem.band.high - problem.band.low, 0) + kTileSize;
  std::vector<Unit> units;
  units.reserve(static_cast<std::size_t>(sequences.count) * problem.kv_heads());
  for (int index = 0; index < sequences.count; ++index) {
    for (int kv_head = 0; kv_head < problem.kv_heads(); ++kv_head) {
      Unit unit{sequences[index], sequences.batch_of(index), kv_head,
                problem.heads() / problem.kv_heads()};
      unit.multiply_adds = static_cast<double>(unit.rows() + kLoadCostInRows) *
                           (std::min(unit.sequence.k_len, band_width) + kLoadCostInRows) *
                           (problem.qk_dim() + problem.v_dim());
      units.push_back(unit);
    }
  }
  if (sequences.packed()) std::ranges::stable_sort(units, std::greater{}, &Unit::multiply_adds);
  return units;
}

double multiply_adds_of(std::span<const Unit> units) {
  double total = 0;
  for (const Unit& unit : units) total += unit.multiply_adds;
  return total;
}

int panels_per_block(std::span<const Unit> units, std::size_t panel_bytes) {
  std::int64_t most = 1;
  for (const Unit& unit : units) most = std::max(most, unit.panels());
  const int fitting = static_cast<int>(kBlockBytes / panel_bytes);
  return static_cast<int>(
      std::min<std::int64_t>(most, std::clamp(fitting, kMinBlockPanels, kMaxBlockPanels)));
}

ForwardSchedule schedule_forward(std::span<const Unit> units, int max_panels, int workers) {
  std::int64_t panels = 0;
  for (const Unit& unit : units) panels += unit.panels();
  ForwardSchedule schedule;
  const std::int64_t even_share = workers > 1 ? panels / workers / kBlocksPerWorker : panels;
  schedule.max_panels = static_cast<int>(std::clamp<std::int64_t>(even_share, 1, max_panels));
  for (const Unit& unit : units) {
    for (std::int64_t end = unit.panels(); end > 0; end -= schedule.max_panels) {
      const std::int64_t first = std::max<std::int64_t>(end - schedule.max_panels, 0);
      schedule.blocks.push_back({&unit, {}, first, static_cast<int>(end - first)});
    }
  }
  if (panels > 0 && panels < std::int64_t{workers} * kBlocksPerWorker) {
    // A strip should have enough keys to outweigh loading its queries and merging its result.
    constexpr int kMinStripCells = 4;
    schedule.key_strips = std::min(pieces_to_fill(static_cast<double>(panels), workers),
                                   std::max(units.front().cells() / kMinStripCells, 1));
  }
  return schedule;
}

std::vector<BackwardTask> schedule_backward(std::span<const Unit> units, bool may_cut_rows,
                                            int workers) {
  std::vector<BackwardTask> tasks;
  if (units.empty()) return tasks;
  const double largest = units.front().multiply_adds;
  const int most_pieces = pieces_to_fill(multiply_adds_of(units) / largest, workers);
  for (const Unit& unit : units) {
    const auto pieces = static_cast<int>(std::ceil(unit.multiply_adds / largest * most_pieces));
    const auto [row_strips, key_strips] = grid_of(unit, pieces, may_cut_rows);
    for (int rows = 0; rows < row_strips; ++rows) {
      for (int keys = 0; keys < key_strips; ++keys) {
        tasks.push_back({&unit, {rows, row_strips}, {keys, key_strips}});
      }
    }
  }
  return tasks;
}

}  // namespace attnkit::cpu
