// Sorts the 64 x 64 cells of the score matrix into skipped, partial and full, two bits a cell.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/mask_program.h"
#include "core/problem.h"
#include "cuda/common/queue.h"
#include "cuda/common/tiling.h"

namespace attnkit::gpu {

/// For each cell of one axis, a row of words that cover 32 cells of the other axis each.
struct CellMap {
  Coverage* words = nullptr;
  TileSlots slots;
  int words_per_row = 0;
  std::int64_t head_stride = 0;  ///< 0 when all heads share the mask

  [[nodiscard]] ATTNKIT_HOST_DEVICE Coverage* row(const Sequence& sequence, int head,
                                                  int cell) const {
    const std::int64_t slot = slots.first_of(sequence) + cell;
    return words + head * head_stride + slot * words_per_row;
  }
};

struct MaskPlan {
  MaskProgram program;
  CellMap by_query, by_key;

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool exists() const { return program.step_count > 0; }
  [[nodiscard]] ATTNKIT_HOST_DEVICE const CellMap& by(Axis axis) const {
    return axis == Axis::kQueries ? by_query : by_key;
  }
};

std::size_t mask_plan_bytes(const AttentionProblem& problem);

/// Fills `memory` with the plan of the problem's mask.
void build_mask_plan(const AttentionProblem& problem, const SequenceTable& sequences, void* memory,
                     Queue& queue);

/// The caller's plan, or a new one in scratch memory, or just the band when that is the whole mask.
MaskPlan mask_plan_for(const AttentionProblem& problem, const SequenceTable& sequences,
                       Queue& queue);

/// The same for a kernel that needs no cells.
MaskProgram mask_program_for(const AttentionProblem& problem, Queue& queue);

}  // namespace attnkit::gpu
