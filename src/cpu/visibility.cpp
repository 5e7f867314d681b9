#include "cpu/visibility.h"

#include <bit>

#include "core/mask_lowering.h"
#include "cpu/workers.h"

namespace attnkit::cpu {

void fill_mask_tables(const AttentionProblem& problem, void* tables, const Context& context) {
  constexpr std::int64_t kEntriesPerTask = 4096;
  for (const TableJob& job : lower_mask(problem, tables).jobs) {
    Workers::for_elements(context, job.entries * kKeysPerWord)
        .for_each(ceil_div(job.entries, kEntriesPerTask), [&](int /*worker*/, std::int64_t task) {
          const std::int64_t end = std::min(job.entries, (task + 1) * kEntriesPerTask);
          for (std::int64_t entry = task * kEntriesPerTask; entry < end; ++entry) job.fill(entry);
        });
  }
}

PlannedMask::PlannedMask(const AttentionProblem& problem, const Context& context) {
  // Lowering only takes the plan's address; nothing here writes to it.
  void* tables = const_cast<void*>(problem.mask_plan);
  if (tables == nullptr && !problem.mask.empty()) {
    tables_ = allocate<std::byte>(static_cast<std::int64_t>(lower_mask(problem, nullptr).bytes));
    tables = tables_.get();
    fill_mask_tables(problem, tables, context);
  }
  const LoweredMask lowered = lower_mask(problem, tables);
  program_ = lowered.program;
  varies_by_head_ = lowered.varies_by_head;
}

Range cells_in_band(const Band& band, const Panel& first, const Panel& last) {
  const Sequence& sequence = first.unit->sequence;
  const Range keys{band.keys_of(sequence, first.token(0)).begin,
                   band.keys_of(sequence, last.token(last.rows - 1)).end};
  return keys.size() == 0 ? Range{} : Range{keys.begin / kTileSize, tiles_for(keys.end)};
}

Coverage coverage_of(const MaskProgram& mask, const Panel& panel, int first_cell) {
  Coverage cells{0, ~0U};
  for (int row = 0; row < panel.rows; ++row) {
    const Coverage of_row =
        mask.coverage(panel.unit->sequence, panel.head(row), panel.token(row), first_cell);
    cells = {cells.any | of_row.any, cells.all & of_row.all};
  }
  return cells;
}

SeenKeys find_visible_keys(const MaskProgram& mask, const Panel& panel, int cell,
                           VisibleKeys& visible) {
  std::uint64_t by_any = 0, by_all = ~std::uint64_t{0};
  for (int row = 0; row < panel.rows; ++row) {
    std::uint64_t keys = 0;
    for (int word = 0; word < 2; ++word) {
      const std::uint32_t bits =
          mask.bits(panel.unit->sequence, panel.head(row), panel.token(row), 2 * cell + word);
      visible.words[word].at[row] = bits;
      keys |= std::uint64_t{bits} << (word * kKeysPerWord);
    }
    by_any |= keys;
    by_all &= keys;
  }
  const Range keys{std::countr_zero(by_any), kTileSize - std::countl_zero(by_any)};
  return {by_any, keys, std::popcount(by_all) == keys.size()};
}

}  // namespace attnkit::cpu
