#include "cpu/schedule.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

namespace attnkit::cpu {
namespace {

/// Loading a cell of keys and values takes about as long as this many rows' products with it.
constexpr int kLoadCostInRows = 16;
/// Larger blocks load K and V less often, until their own tiles no longer stay in the L2 cache.
constexpr std::size_t kBlockBytes = 512 << 10;
constexpr int kMinBlockPanels = 4;
/// With this many blocks each, workers finish close together even under a causal mask.
constexpr int kBlocksPerWorker = 4;
/// A strip should have enough keys to outweigh loading its queries and merging its result.
constexpr int kMinStripCells = 4;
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
  // Gathering panels may hold one row each, so their dq could outgrow the arrays many times.
  const int max_key_strips = unit.gathers() && unit.panels() > unit.cells() ? 1 : unit.cells();
  const auto memory = [&](Grid grid) {
    return grid.key_strips * unit.panels() + std::int64_t{grid.row_strips} * 2 * unit.cells();
  };
  for (; pieces > 1; --pieces) {
    std::optional<Grid> best;
    for (int row_strips = 1; row_strips <= pieces && row_strips <= max_row_strips; ++row_strips) {
      const Grid grid{row_strips, pieces / row_strips};
      if (pieces % row_strips != 0 || grid.key_strips > max_key_strips) continue;
      if (!best || memory(grid) < memory(*best)) best = grid;
    }
    if (best) return *best;
  }
  return {};
}

double panel_work(const Unit& unit) {
  return unit.rows() > 0 ? unit.multiply_adds / static_cast<double>(unit.panels()) : 0;
}

/// Cuts the longest panels into enough pieces to fill the workers, and the others in proportion.
void split_by_total_work(std::span<const Unit> units, int workers, std::span<int> key_strips) {
  double longest = 0;
  for (const Unit& unit : units) longest = std::max(longest, panel_work(unit));
  const double total = multiply_adds_of(units);
  if (total >= longest * workers * kBlocksPerWorker) return;
  const int most_pieces = pieces_to_fill(total / longest, workers);
  for (const Unit& unit : units) {
    const auto pieces = static_cast<int>(std::ceil(panel_work(unit) / longest * most_pieces));
    const int affordable = tiles_for(unit.keys_in_band) / (unit.in_place ? 1 : kMinStripCells);
    int& strips = key_strips[unit.sequence.index];
    strips = std::max(strips, std::min(pieces, affordable));
  }
}

/// Gives a long sequence enough tasks for any likely number of workers, without knowing it.
void split_by_own_length(std::span<const Unit> units, std::span<int> key_strips) {
  constexpr int kKeysPerStrip = 512, kTasksPerSequence = 64;
  std::vector<std::int64_t> panels(key_strips.size());
  for (const Unit& unit : units) panels[unit.sequence.index] += unit.panels();
  for (const Unit& unit : units) {
    if (unit.rows() == 0) continue;
    const auto wanted = static_cast<int>(kTasksPerSequence / panels[unit.sequence.index]);
    key_strips[unit.sequence.index] =
        std::max(std::min(unit.keys_in_band / kKeysPerStrip, wanted), 1);
  }
}

/// The two ways round differently, so the choice looks at nothing else in the batch.
bool reads_in_place(std::int64_t rows_per_head, int keys) {
  // Up to kFewRows, tiles would leave lanes idle. Beyond that their faster products win, unless
  // the keys are so many that fetching them takes most of the time.
  constexpr int kFewRows = 8, kFewRowsForManyKeys = 20, kManyKeys = 256;
  return rows_per_head <= (keys >= kManyKeys ? kFewRowsForManyKeys : kFewRows);
}

}  // namespace

std::vector<Unit> units_of(const AttentionProblem& problem, std::span<const Sequence> sequences,
                           const Gathering& gathering, int max_kv_heads) {
  const int band_width = gathering ? gathering.most_keys
                                   : std::max(problem.band.high - problem.band.low, 0) + kTileSize;
  const int kv_heads = problem.kv_heads();
  std::vector<Unit> units;
  if (kv_heads == 0) return units;
  for (const Sequence& sequence : sequences) {
    Unit unit{.sequence = sequence,
              .batch = problem.packing ? 0 : sequence.index,
              .group = problem.heads() / kv_heads,
              .heads_per_list = gathering.heads_per_list,
              .keys_in_band = std::min(sequence.k_len, band_width)};
    unit.in_place = gathering ? reads_in_place(unit.heads_per_list, unit.keys_in_band)
                              : reads_in_place(unit.rows_per_head(), sequence.k_len);
    const auto fitting = kTileSize / std::max<std::int64_t>(unit.rows_per_head(), 1);
    const int most_heads =
        unit.in_place && !gathering ? std::min(static_cast<int>(fitting), max_kv_heads) : 1;
    for (int left = ceil_div(kv_heads, most_heads); left > 0; --left) {
      unit.kv_heads = ceil_div(kv_heads - unit.kv_head, left);
      const std::int64_t loads =
          gathering ? std::max<std::int64_t>(unit.panels(), 1) : unit.kv_heads;
      unit.multiply_adds = static_cast<double>(unit.rows() + kLoadCostInRows * loads) *
                           (unit.keys_in_band + kLoadCostInRows) *
                           (problem.qk_dim() + problem.v_dim());
      units.push_back(unit);
      unit.kv_head += unit.kv_heads;
    }
  }
  if (!std::ranges::is_sorted(units, std::greater{}, &Unit::multiply_adds)) {
    std::ranges::stable_sort(units, std::greater{}, &Unit::multiply_adds);
  }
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

ForwardSchedule schedule_forward(std::span<const Unit> units, int sequences, int max_panels,
                                 int workers, Splitting splitting) {
  std::int64_t panels = 0;
  for (const Unit& unit : units) panels += unit.panels();
  ForwardSchedule schedule;
  const std::int64_t even_share = workers > 1 ? panels / workers / kBlocksPerWorker : panels;
  schedule.max_panels = static_cast<int>(std::clamp<std::int64_t>(even_share, 1, max_panels));
  schedule.key_strips.assign(sequences, 1);
  if (splitting == Splitting::kByOwnLength) {
    split_by_own_length(units, schedule.key_strips);
  } else {
    split_by_total_work(units, workers, schedule.key_strips);
  }
  for (const Unit& unit : units) {
    const int strips = schedule.key_strips[unit.sequence.index];
    for (std::int64_t end = unit.panels(); end > 0; end -= schedule.max_panels) {
      const std::int64_t first = std::max<std::int64_t>(end - schedule.max_panels, 0);
      const RowBlock block{&unit, {}, first, static_cast<int>(end - first)};
      for (int strip = 0; strip < strips; ++strip)
        schedule.tasks.push_back({block, {strip, strips}});
    }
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
