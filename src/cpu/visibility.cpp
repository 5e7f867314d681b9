#include "cpu/visibility.h"

#include <bit>

#include "cpu/workers.h"

namespace attnkit::cpu {
namespace {

/// Calls `visit(row, value)` with the mask's value for each row. Leaves of large blocks are slow to
/// read, so the rows that share a block share one reading.
template <class OfRange, class OfLeaf, class Visit>
void evaluate_rows(const MaskProgram& mask, const Panel& panel, OfRange of_range, OfLeaf of_leaf,
                   Visit visit) {
  struct Reading {
    int head = 0, end_token = 0;
    decltype(of_range({})) value{};
  };
  Reading latest[Mask::kMaxLeaves];
  for (int row = 0; row < panel.rows; ++row) {
    const int head = panel.head(row), token = panel.token(row);
    const auto read = [&](const MaskLeaf& leaf) {
      if (leaf.kind != MaskLeaf::Kind::kBlocks) return of_leaf(leaf, head, token);
      Reading& reading = latest[&leaf - mask.leaves.data()];
      // Tokens start again with each KV head of a unit.
      if (token >= reading.end_token || token < reading.end_token - leaf.rows_per_entry ||
          (head != reading.head && leaf.head_stride != 0)) {
        reading = {head, round_up(token + 1, leaf.rows_per_entry), of_leaf(leaf, head, token)};
      }
      return reading.value;
    };
    visit(row, mask.evaluate(of_range(mask.band.keys_of(panel.unit->sequence, token)), read));
  }
}

Coverage coverage_of(const MaskProgram& mask, const Panel& panel, int first_cell) {
  const auto of_range = [&](Range keys) { return attnkit::coverage_of(keys, first_cell); };
  const auto of_leaf = [&](const MaskLeaf& leaf, int head, int token) {
    return leaf.coverage(panel.unit->sequence, head, token, first_cell);
  };
  Coverage cells{0, ~0U};
  evaluate_rows(mask, panel, of_range, of_leaf, [&](int /*row*/, Coverage of_row) {
    cells = {cells.any | of_row.any, cells.all & of_row.all};
  });
  return cells;
}

constexpr std::int64_t kEntriesPerTask = 4096;

template <class Fill>
void fill_entries(std::int64_t entries, std::int64_t per_task, const Context& context, Fill fill) {
  Workers::for_elements(context, entries * kKeysPerWord)
      .for_each(ceil_div(entries, per_task), [&](int /*worker*/, std::int64_t task) {
        const std::int64_t end = std::min(entries, (task + 1) * per_task);
        for (std::int64_t entry = task * per_task; entry < end; ++entry) fill(entry);
      });
}

/// Writes rows of indices in ascending order, each once. Only the constructor allocates.
class SelectionSorter {
 public:
  explicit SelectionSorter(const SelectionJob& job)
      : job_(job),
        marks_(job.blocks / kBits / kMostWordsPerIndex < job.size ? job.blocks / kBits + 1 : 0),
        ids_(marks_.empty() ? job.size : 0) {}

  void sort(std::int64_t row) {
    int* entry = job_.entry(row);
    const std::int64_t offset = job_.offset_of(row);
    const int* end =
        marks_.empty() ? by_comparing(offset, entry + 1) : by_marking(offset, entry + 1);
    *entry = static_cast<int>(end - entry - 1);
  }

 private:
  /// Scanning so many words costs less than one index's share of the comparisons.
  static constexpr int kBits = 64, kMostWordsPerIndex = 16;

  int* by_marking(std::int64_t offset, int* sorted) {
    for (int at = 0; at < job_.size; ++at) {
      const int id = job_.id(offset, at);
      if (id != kMaxLength) marks_[id / kBits] |= std::uint64_t{1} << id % kBits;
    }
    for (int word = 0; word < std::ssize(marks_); ++word) {
      for (std::uint64_t& marks = marks_[word]; marks != 0; marks &= marks - 1) {
        *sorted++ = word * kBits + std::countr_zero(marks);
      }
    }
    return sorted;
  }

  int* by_comparing(std::int64_t offset, int* sorted) {
    for (int at = 0; at < job_.size; ++at) ids_[at] = job_.id(offset, at);
    std::ranges::sort(ids_);
    return std::unique_copy(ids_.begin(), std::ranges::lower_bound(ids_, kMaxLength), sorted);
  }

  const SelectionJob& job_;
  std::vector<std::uint64_t> marks_;  ///< a bit for each block, unless those are too many
  std::vector<int> ids_;
};

void sort_selections(const SelectionJob& job, const Context& context) {
  const Workers workers = Workers::for_elements(context, job.table_rows * job.size * kKeysPerWord);
  auto team = workers.make_team<SelectionSorter>(job.table_rows, job);
  workers.for_each(job.table_rows, [&](int worker, std::int64_t row) { team[worker].sort(row); });
}

}  // namespace

void fill_mask_tables(const LoweredMask& mask, const Context& context) {
  for (const TableJob& job : mask.jobs) {
    for (int pass = 0; pass < job.passes(); ++pass) {
      const std::int64_t per_task = pass == TableJob::kEnter ? job.entries + 1 : kEntriesPerTask;
      fill_entries(job.entries, per_task, context, [&](std::int64_t at) { job.fill(pass, at); });
    }
  }
  for (const SelectionJob& job : mask.selections) sort_selections(job, context);
}

PlannedMask::PlannedMask(const AttentionProblem& problem, const Context& context,
                         const Gathering& gathering) {
  LoweredMask lowered = lower_mask(problem);
  if (problem.mask_plan.memory == nullptr && lowered.bytes > 0) {
    const auto* keep = problem.mask_plan.keep;
    if (keep == nullptr) tables_ = allocate<std::byte>(static_cast<std::int64_t>(lowered.bytes));
    lowered.place_at(keep != nullptr ? (*keep)(lowered.bytes) : tables_.get());
  }
  if (!problem.mask_plan.filled) fill_mask_tables(lowered, context);
  const auto allocate_bits = [&](std::int64_t words) {
    return bits_.emplace_back(allocate<std::uint32_t>(words)).get();
  };
  if (!gathering) {
    for (const SelectionBits& bits : lowered.turn_selections_into_bits(problem, allocate_bits)) {
      fill_entries(bits.entries, kEntriesPerTask, context, [&](std::int64_t at) { bits.fill(at); });
    }
  }
  program_ = lowered.program;
}

Range cells_in_band(const Band& band, const Panel& first, const Panel& last) {
  const Sequence& sequence = first.unit->sequence;
  const Range keys{band.keys_of(sequence, first.token(0)).begin,
                   band.keys_of(sequence, last.token(last.rows - 1)).end};
  return keys.size() == 0 ? Range{} : Range{keys.begin / kTileSize, tiles_for(keys.end)};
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

void Survey::advance(const MaskProgram& mask, const Panel& panel, Range cells) {
  const int after = cells.begin + kCellsPerCoverage;
  coverage = {};
  if (next_cell >= after) return;
  coverage = coverage_of(mask, panel, cells.begin);
  // Searching pays only where the panel has left its visible keys behind.
  Range hidden{after * kTileSize, (coverage.any == 0 ? cells.end : after) * kTileSize};
  for (int row = 0; row < panel.rows && hidden.size() > 0; ++row) {
    hidden.end =
        skip_hidden_keys(mask, panel.unit->sequence, panel.head(row), panel.token(row), hidden);
  }
  next_cell = std::max(hidden.end / kTileSize, after);
}

SeenKeys find_visible_keys(const MaskProgram& mask, const Panel& panel, int cell,
                           VisibleKeys& visible) {
  const Sequence& sequence = panel.unit->sequence;
  const auto join = [](std::uint32_t low, std::uint64_t high) {
    return low | high << kKeysPerWord;
  };
  const auto of_range = [&](Range keys) {
    return join(bits_of(keys, cell * kTileSize), bits_of(keys, cell * kTileSize + kKeysPerWord));
  };
  const auto of_leaf = [&](const MaskLeaf& leaf, int head, int token) {
    const Reach seen = leaf.reach(sequence, head, token);
    if (!seen.has_gaps) return of_range(seen.keys);
    return join(leaf.bits(sequence, head, token, 2 * cell),
                leaf.bits(sequence, head, token, 2 * cell + 1));
  };
  std::uint64_t by_any = 0, by_all = ~std::uint64_t{0};
  evaluate_rows(mask, panel, of_range, of_leaf, [&](int row, std::uint64_t keys) {
    visible.words[0].at[row] = static_cast<std::uint32_t>(keys);
    visible.words[1].at[row] = static_cast<std::uint32_t>(keys >> kKeysPerWord);
    by_any |= keys;
    by_all &= keys;
  });
  const Range keys{std::countr_zero(by_any), kTileSize - std::countl_zero(by_any)};
  return {by_any, keys, std::popcount(by_all) == keys.size()};
}

}  // namespace attnkit::cpu
