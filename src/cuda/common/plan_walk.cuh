// The passing tiles that a kept tile meets under a planned mask. A whole warp walks together.
#pragma once

#include "cuda/common/mask_plan.h"
#include "cuda/common/warp.cuh"

namespace attnkit::gpu {

template <Axis kKept, int kKeptRows, int kPassingRows>
class PlanWalk {
 public:
  ATTNKIT_DEVICE PlanWalk(const MaskPlan& plan, const Sequence& sequence, int head, int first)
      : plan_(plan),
        sequence_(sequence),
        head_(head),
        first_(first),
        row_(plan.by(kKept).row(sequence, head, first / kKeysPerCell)),
        second_row_(kKeptRows > kKeysPerCell && first + kKeysPerCell < length_of(sequence, kKept)
                        ? plan.by(kKept).words_per_row
                        : 0),
        cells_(ceil_div(length_of(sequence, other(kKept)), kKeysPerCell)) {}

  ATTNKIT_DEVICE int count() const { return count_below(cells_); }

  /// Calls `visit(first, partial)` from the last tile down.
  template <class Visit>
  ATTNKIT_DEVICE void for_each(Visit visit) const {
    for (int base = (cells_ - 1) / kCellsPerRound * kCellsPerRound; base >= 0;
         base -= kCellsPerRound) {
      const Coverage mine = tiles_from(base + 32 * lane_index(), cells_);
      for (auto lanes = __ballot_sync(kAllLanes, mine.any != 0); lanes != 0;) {
        const int lane = take_highest(lanes);
        const std::uint32_t full = __shfl_sync(kAllLanes, mine.all, lane);
        for (auto tiles = __shfl_sync(kAllLanes, mine.any, lane); tiles != 0;) {
          const int bit = take_highest(tiles);
          visit((base + 32 * lane + bit) * kKeysPerCell, (full >> bit & 1) == 0);
        }
      }
    }
  }

  /// The same walk a step at a time. `end` is a multiple of the tile size.
  ATTNKIT_DEVICE PassingTile last_before(int end) const {
    const int end_cell = min(end / kKeysPerCell, cells_);
    for (int base = (end_cell - 1) / 32 * 32; base >= 0; base -= 32) {
      const Coverage tiles = tiles_from(base, end_cell);
      if (tiles.any == 0) continue;
      const int bit = highest_bit(tiles.any);
      return {(base + bit) * kKeysPerCell, (tiles.all >> bit & 1) == 0};
    }
    return {};
  }

  /// How many earlier kept tiles also meet the passing tile that starts at `passing`.
  ATTNKIT_DEVICE int turn(int passing) const {
    return PlanWalk<other(kKept), kPassingRows, kKeptRows>(plan_, sequence_, head_, passing)
        .count_below(first_ / kKeysPerCell);
  }

  ATTNKIT_DEVICE int count_below(int end_cell) const {
    int tiles = 0;
    for (int cell = 32 * lane_index(); cell < end_cell; cell += kCellsPerRound) {
      tiles += __popc(tiles_from(cell, end_cell).any);
    }
    return __reduce_add_sync(kAllLanes, tiles);
  }

 private:
  static_assert(kKeptRows == kKeysPerCell || kKeptRows == 2 * kKeysPerCell);
  static_assert(kPassingRows == kKeysPerCell || kPassingRows == 2 * kKeysPerCell);
  static constexpr int kCellsPerRound = 32 * kWarpSize;

  ATTNKIT_DEVICE static int take_highest(std::uint32_t& bits) {
    const int bit = highest_bit(bits);
    bits ^= 1U << bit;
    return bit;
  }

  /// The tiles among 32 cells, each at the bit of its first cell.
  ATTNKIT_DEVICE Coverage tiles_from(int first_cell, int end_cell) const {
    if (first_cell >= end_cell) return {};
    const Coverage upper = row_[first_cell / 32], lower = row_[first_cell / 32 + second_row_];
    Coverage cells{(upper.any | lower.any) & low_bits(end_cell - first_cell),
                   upper.all & lower.all};
    if (kKept == Axis::kKeys && kKeptRows > kKeysPerCell && second_row_ == 0) {
      cells.all = 0;  // half the keys do not exist
    }
    if constexpr (kPassingRows == kKeysPerCell) return cells;
    return {(cells.any | cells.any >> 1) & 0x55555555, cells.all & cells.all >> 1};
  }

  const MaskPlan& plan_;
  const Sequence& sequence_;
  int head_, first_;
  const Coverage* row_;
  int second_row_;  // the distance to the tile's second row of cells; 0 if it has none
  int cells_;
};

}  // namespace attnkit::gpu
