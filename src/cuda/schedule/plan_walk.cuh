// The passing tiles that a kept tile meets under a planned mask. A whole warp walks together.
#pragma once

#include "cuda/ops/mask_plan.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

/// The tiles down to `run_begin` follow without a gap, and are as partial as this one.
struct PassingRun : PassingTile {
  int run_begin = 0;
};

template <Axis kKept>
class PlanWalk {
 public:
  ATTNKIT_DEVICE PlanWalk(const MaskPlan& plan, const Sequence& sequence, int head, int first)
      : plan_(plan),
        sequence_(sequence),
        head_(head),
        first_(first),
        list_(plan.by(kKept)[plan.by(kKept).index_of(sequence, head, first)]) {}

  ATTNKIT_DEVICE int count() const { return count_before(kMaxLength); }

  /// Calls `visit(first, partial)` from the last tile down.
  template <class Visit>
  ATTNKIT_DEVICE void for_each(Visit visit) const {
    for (int at = list_.size - 1; at >= 0; --at) {
      const TileRun& run = list_.runs[at];
      for (int word = run.words.end - 1; word >= run.words.begin; --word) {
        for (Coverage left = run.tiles; left.any != 0;) {
          const int bit = highest_bit(left.any);
          left.any ^= 1U << bit;
          visit(row_of(word, bit), (left.all >> bit & 1) == 0);
        }
      }
    }
  }

  /// The same walk a run at a time, for passing tiles of one cell. `end` is where a cell begins.
  ATTNKIT_DEVICE PassingRun last_before(int end) const {
    const int end_cell = end / kKeysPerCell, end_word = end_cell / kCellsPerCoverage;
    for (int at = list_.find(end_word); at >= 0; --at) {
      const auto [words, tiles] = list_.runs[at];
      const bool ends_empty = (tiles.any & low_bits(end_cell % kCellsPerCoverage)) == 0;
      const int word = min(ends_empty ? end_word - 1 : end_word, words.end - 1);
      if (word < words.begin) continue;
      const int bit = highest_bit(tiles.any & low_bits(end_cell - word * kCellsPerCoverage));
      const bool partial = (tiles.all >> bit & 1) == 0;
      const std::uint32_t unlike = ~(partial ? tiles.any & ~tiles.all : tiles.all) & low_bits(bit);
      return {{row_of(word, bit), partial}, row_of(word, highest_bit(unlike) + 1)};
    }
    return {{}, -1};
  }

  /// How many earlier kept tiles also meet the passing tile that starts at `passing`. It is
  /// negative if that tile does not expect this one, which a list that outgrew its memory added.
  ATTNKIT_DEVICE int turn(int passing) const {
    const PlanWalk<other(kKept)> of_passing(plan_, sequence_, head_, passing);
    const int before = of_passing.count_before(first_);
    return of_passing.count_before(first_ + kKeysPerCell) > before ? before : -1;
  }

  ATTNKIT_DEVICE int count_before(int end) const {
    const int word = end / kKeysPerCoverage, bit = end / kKeysPerCell % kCellsPerCoverage;
    int count = 0;
#pragma unroll 1
    for (int at = lane_index(); at < list_.size; at += kWarpSize) {
      const auto [words, tiles] = list_.runs[at];
      count += Range{words.begin, min(words.end, word)}.size() * __popc(tiles.any);
      if (words.contains(word)) count += __popc(tiles.any & low_bits(bit));
    }
    return __reduce_add_sync(kAllLanes, count);
  }

 private:
  ATTNKIT_DEVICE static int row_of(int word, int bit) {
    return word * kKeysPerCoverage + bit * kKeysPerCell;
  }

  const MaskPlan& plan_;
  const Sequence& sequence_;
  int head_, first_;
  TileList list_;
};

}  // namespace attnkit::gpu
