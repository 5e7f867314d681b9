// The passing tiles that a kept tile meets, under a band or a planned mask as the call has it.
#pragma once

#include "cuda/schedule/plan_walk.cuh"
#include "cuda/schedule/workload.h"

namespace attnkit::gpu {

/// Goes from the last tile down, and looks at the mask only between runs of like tiles. A tile
/// smaller than a plan's cell counts as its cell does. Whole warps walk.
template <Axis kKept, int kKeptRows, int kPassingRows, Features kFeatures>
class TileWalk {
 public:
  using Step = PassingRun;

  /// `head` is that of the queries.
  ATTNKIT_DEVICE TileWalk(const Workload& workload, const Work& work, int head)
      : workload_(workload), work_(work), head_(head) {}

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
    if (!workload_.planned<kFeatures>()) {
      const Banded band(workload_.mask.program.band, sequence, work_.first);
      const PassingTile tile = band.last_before(end);
      // In uniform registers, a step leaves the others to the main loop.
      return {{uniform(tile.first), uniform(tile.partial) != 0},
              uniform(tile.partial ? tile.first : band.first_full())};
    }
    Step step = PlanWalk<kKept>(workload_.mask, sequence, head_, work_.first).last_before(end);
    if (kPassingRows < kKeysPerCell && step.exists()) {
      const int last_row = min(step.first + kKeysPerCell, length_of(sequence, other(kKept))) - 1;
      step.first = last_row / kPassingRows * kPassingRows;
    }
    return step;
  }

  /// See `PlanWalk::turn`. Under a plan, a kept tile must be a whole cell.
  ATTNKIT_DEVICE int turn(int passing) const {
    if (!workload_.planned<kFeatures>()) {
      return Banded(workload_.mask.program.band, work_.sequence, work_.first).turn(passing);
    }
    return PlanWalk<kKept>(workload_.mask, work_.sequence, head_, work_.first).turn(passing);
  }

 private:
  static_assert(kPassingRows <= kKeysPerCell);
  using Banded = BandWalk<kKept, kKeptRows, kPassingRows>;

  const Workload& workload_;
  const Work& work_;
  int head_;
};

}  // namespace attnkit::gpu
