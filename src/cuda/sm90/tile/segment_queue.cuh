#pragma once

#include "cuda/decode/schedule.h"
#include "cuda/sm90/tile/ring.cuh"

namespace attnkit::gpu::sm90 {

/// Carries a block's segments from one warp to the others, which then need no registers for the
/// schedule.
class SegmentQueue {
 public:
  ATTNKIT_DEVICE void init(int taking_warps) { ring_.init(1, taking_warps); }

  /// Calls `list(announce)`. `announce(segment)` hands a segment on, and returns the copy that the
  /// others read. Warps that only share the dealer's code announce nothing.
  template <class List>
  ATTNKIT_DEVICE void deal(List list, bool is_dealer = true) {
    RingWriter slots(ring_);
    const auto announce = [&](const Segment& segment) -> const Segment& {
      if (!is_dealer) return segment;
      const Segment& copy = segments_[slots.stage()];
      slots.fill(0, [&](int stage, Mbarrier&) { segments_[stage] = segment; });
      __syncwarp();
      return copy;
    };
    list(announce);
    announce({.part = -1});
  }

  template <class Compute>
  ATTNKIT_DEVICE void take(Compute compute) {
    for (RingReader slots(ring_);; slots.release()) {
      Segment& segment = segments_[slots.acquire()];
      if (uniform(segment.part) < 0) return;
      compute(segment, Range{uniform(segment.tiles.begin), uniform(segment.tiles.end)});
    }
  }

 private:
  Ring<2> ring_;
  Segment segments_[2];
};

}  // namespace attnkit::gpu::sm90
