#include "cuda/common/mask_plan.h"

#include <algorithm>

#include "core/mask_lowering.h"
#include "cuda/common/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kCellsPerWord = 32;

/// A plan's memory holds the mask's tables, then the cells by query, then the cells by key.
struct PlanLayout {
  LoweredMask lowered;
  MaskPlan plan;
  int heads = 1;
  std::size_t bytes = 0;

  PlanLayout(const AttentionProblem& problem, void* memory)
      : lowered(lower_mask(problem, memory)), bytes(lowered.bytes) {
    heads = lowered.varies_by_head ? problem.heads() : 1;
    const Sequences sequences = sequences_of(problem);
    const auto place = [&](Axis axis, int length, int other_length) {
      CellMap map;
      const bool shared = !lowered.varies_by_sequence && !sequences.packed();
      map.slots = TileSlots::of(shared ? 1 : sequences.count, sequences.packed(), axis, length,
                                kKeysPerCell);
      if (shared) map.slots.per_sequence = 0;
      map.words_per_row = ceil_div(other_length, kKeysPerCell * kCellsPerWord);
      const std::int64_t words = std::int64_t{map.slots.count} * map.words_per_row;
      map.head_stride = heads > 1 ? words : 0;
      if (memory != nullptr)
        map.words = reinterpret_cast<Coverage*>(static_cast<char*>(memory) + bytes);
      bytes += heads * words * sizeof(Coverage);
      return map;
    };
    plan.program = lowered.program;
    plan.by_query =
        place(Axis::kQueries, problem.q_len(), std::min(problem.k_len(), sequences.max_k_len));
    plan.by_key =
        place(Axis::kKeys, problem.k_len(), std::min(problem.q_len(), sequences.max_q_len));
  }
};

__global__ void table_kernel(const __grid_constant__ TableJob job) {
  for_each_item(job.entries, [&](std::int64_t entry) { job.fill(entry); });
}

void fill_tables(const LoweredMask& lowered, Queue& queue) {
  for (const TableJob& job : lowered.jobs) {
    queue.launch(table_kernel, queue.grid_for(job.entries), job);
  }
}

/// A warp makes each word of the map. For a word by query, its lanes take the 64 queries of the
/// cell; for a word by key, they take 32 cells of queries from the finished map by query.
template <Axis kAxis>
__global__ void cell_kernel(const __grid_constant__ MaskPlan plan, SequenceTable sequences,
                            std::int64_t words) {
  const CellMap& map = plan.by(kAxis);
  for_each_item(words * kWarpSize, [&](std::int64_t thread) {
    const std::int64_t index = thread / kWarpSize, map_row = index / map.words_per_row;
    const auto head = static_cast<int>(map_row / map.slots.count);
    const auto [sequence, first] = map.slots.find(sequences, map_row % map.slots.count);
    const int first_cell = index % map.words_per_row * kCellsPerWord;
    if (first >= length_of(sequence, kAxis)) return;

    Coverage cells;
    if constexpr (kAxis == Axis::kQueries) {
      cells.all = ~0U;
      for (int row = first + lane_index(); row < min(first + kKeysPerCell, sequence.q_len);
           row += kWarpSize) {
        const Coverage of_row = plan.program.coverage(sequence, head, row, first_cell);
        cells = {cells.any | of_row.any, cells.all & of_row.all};
      }
      cells = {__reduce_or_sync(kAllLanes, cells.any), __reduce_and_sync(kAllLanes, cells.all)};
    } else {
      const int query_cell = first_cell + lane_index(), key_cell = first / kKeysPerCell;
      if (query_cell < ceil_div(sequence.q_len, kKeysPerCell)) {
        cells = plan.by_query.row(sequence, head, query_cell)[key_cell / kCellsPerWord];
      }
      const int bit = key_cell % kCellsPerWord;
      cells = {__ballot_sync(kAllLanes, cells.any >> bit & 1),
               __ballot_sync(kAllLanes, cells.all >> bit & 1)};
    }
    if (lane_index() == 0) map.words[index] = cells;
  });
}

template <Axis kAxis>
void sort_cells(const PlanLayout& layout, const SequenceTable& sequences, Queue& queue) {
  const CellMap& map = layout.plan.by(kAxis);
  const std::int64_t words = std::int64_t{layout.heads} * map.slots.count * map.words_per_row;
  queue.launch(cell_kernel<kAxis>, queue.grid_for(words * kWarpSize), layout.plan, sequences,
               words);
}

}  // namespace

std::size_t mask_plan_bytes(const AttentionProblem& problem) {
  return problem.mask.empty() ? 0 : PlanLayout(problem, nullptr).bytes;
}

void build_mask_plan(const AttentionProblem& problem, const SequenceTable& sequences, void* memory,
                     Queue& queue) {
  if (problem.mask.empty() || sequences.count == 0) return;
  const PlanLayout layout(problem, memory);
  fill_tables(layout.lowered, queue);
  sort_cells<Axis::kQueries>(layout, sequences, queue);
  sort_cells<Axis::kKeys>(layout, sequences, queue);
}

MaskPlan mask_plan_for(const AttentionProblem& problem, const SequenceTable& sequences,
                       Queue& queue) {
  if (problem.mask.empty()) return {.program = {.band = problem.band}};
  void* memory = const_cast<void*>(problem.mask_plan);
  if (memory == nullptr) {
    memory = queue.scratch<char>(mask_plan_bytes(problem));
    build_mask_plan(problem, sequences, memory, queue);
  }
  return PlanLayout(problem, memory).plan;
}

MaskProgram mask_program_for(const AttentionProblem& problem, Queue& queue) {
  if (problem.mask.empty()) return {.band = problem.band};
  if (problem.mask_plan != nullptr) {
    return lower_mask(problem, const_cast<void*>(problem.mask_plan)).program;
  }
  const LoweredMask lowered =
      lower_mask(problem, queue.scratch<char>(lower_mask(problem, nullptr).bytes));
  fill_tables(lowered, queue);
  return lowered.program;
}

}  // namespace attnkit::gpu
