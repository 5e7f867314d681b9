// The passing tiles that a kept tile meets, under a band or a planned mask as the call has it.
#pragma once

#include "cuda/common/plan_walk.cuh"
#include "cuda/common/schedule.h"
#include "cuda/common/score_tile.cuh"

namespace attnkit::gpu {

/// Goes from the last tile down, and looks at the mask only between runs of like tiles. A tile
/// smaller than a plan's cell counts as its cell does.
template <Axis kKept, int kKeptRows, int kPassingRows>
class TileWalk {
 public:
  using Step = PassingRun;

  /// `head` is that of the queries.
  ATTNKIT_DEVICE TileWalk(const MaskPlan& mask, const Work& work, int head)
      : mask_(mask), work_(work), head_(head) {}

  ATTNKIT_DEVICE Step start() const { return last_before(kMaxLength); }

  ATTNKIT_DEVICE Step after(Step step) const {
    if (step.first <= step.run_begin) [[unlikely]] {
      return last_before(step.first);
    }
    step.first -= kPassingRows;
    return step;
  }

  /// `end` is where a run begins.
  ATTNKIT_DEVICE Step last_before(int end) const {
    const Sequence& sequence = work_.sequence;
    if (!mask_.exists()) {
      const Banded band(mask_.program.band, sequence, work_.first);
      const PassingTile tile = band.last_before(end);
      return {tile, tile.partial ? tile.first : band.first_full()};
    }
    return planned_before(mask_, work_, head_, end);
  }

 private:
  /// A call, so that its registers do not crowd the main loop of a band.
  __device__ __noinline__ static Step planned_before(const MaskPlan& mask, const Work& work,
                                                     int head, int end) {
    const Sequence& sequence = work.sequence;
    Step step = PlanWalk<kKept>(mask, sequence, head, work.first).last_before(end);
    if (kPassingRows < kKeysPerCell && step.exists()) {
      const int last_row = min(step.first + kKeysPerCell, length_of(sequence, other(kKept))) - 1;
      step.first = last_row / kPassingRows * kPassingRows;
    }
    return step;
  }

  static_assert(kPassingRows <= kKeysPerCell);
  using Banded = BandWalk<kKept, kKeptRows, kPassingRows>;

  const MaskPlan& mask_;
  const Work& work_;
  int head_;
};

template <int kColumns, Axis kRows>
ATTNKIT_DEVICE Visibility<kColumns> planned_visibility(const MaskPlan& mask,
                                                       ScoreTile<kRows> tile) {
  if constexpr (kRows == Axis::kKeys || kColumns >= kKeysPerCell) {
    return Visibility<kColumns>::of(mask.program, tile);
  } else {
    // A warp evaluates the program for a whole cell of keys at once.
    const int offset = tile.first_column % kKeysPerCell;
    const auto cell = Visibility<kKeysPerCell>::of(mask.program, tile.shifted(-offset));
    const auto part = [&](int half) {
      return (offset < 32 ? cell.words[half][0] : cell.words[half][1]) >> offset % 32;
    };
    return {{{part(0)}, {part(1)}}};
  }
}

/// For a tile that starts at a multiple of `kColumns`.
template <int kColumns, Axis kRows>
ATTNKIT_DEVICE Visibility<kColumns> visibility_under(const MaskPlan& mask,
                                                     const ScoreTile<kRows>& tile) {
  return mask.exists() ? planned_visibility<kColumns>(mask, tile)
                       : Visibility<kColumns>::of(mask.program.band, tile);
}

}  // namespace attnkit::gpu
