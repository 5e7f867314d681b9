#include "cpu/visibility.h"

#include <bit>

#include "cpu/workers.h"

namespace attnkit::cpu {

void fill_mask_tables(const LoweredMask& mask, const Context& context) {
  for (const TableJob& job : mask.jobs) {
    const Workers workers = Workers::for_elements(context, job.entries * kKeysPerWord);
    for (int pass = 0; pass < job.passes(); ++pass) {
      const std::int64_t per_task = pass == TableJob::kEnter ? job.entries + 1 : 4096;
      workers.for_each(ceil_div(job.entries, per_task), [&](int /*worker*/, std::int64_t task) {
        const std::int64_t end = std::min(job.entries, (task + 1) * per_task);
        for (std::int64_t entry = task * per_task; entry < end; ++entry) job.fill(pass, entry);
      });
    }
  }
}

PlannedMask::PlannedMask(const AttentionProblem& problem, const Context& context) {
  LoweredMask lowered = lower_mask(problem);
  if (problem.mask_plan.memory == nullptr && !lowered.jobs.empty()) {
    tables_ = allocate<std::byte>(static_cast<std::int64_t>(lowered.bytes));
    lowered.place_at(tables_.get());
  }
  if (!problem.mask_plan.filled) fill_mask_tables(lowered, context);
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

int skip_hidden_keys(const MaskProgram& mask, const Sequence& sequence, int head, int row,
                     Range keys) {
  // One side of an intersection may lead to keys that the other hides.
  for (int key = keys.begin, next = 0; key < keys.end; key = next) {
    next = mask.next_visible(sequence, head, row, key);
    if (next == key) return key;
  }
  return keys.end;
}

int next_visible_cell(const MaskProgram& mask, const Panel& panel, Range cells) {
  Range hidden{cells.begin * kTileSize, cells.end * kTileSize};
  for (int row = 0; row < panel.rows && hidden.size() > 0; ++row) {
    hidden.end =
        skip_hidden_keys(mask, panel.unit->sequence, panel.head(row), panel.token(row), hidden);
  }
  return std::max(hidden.end / kTileSize, cells.begin);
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
