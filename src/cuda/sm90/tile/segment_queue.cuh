#pragma once

#include "cuda/decode/rows.cuh"
#include "cuda/sm90/tile/ring.cuh"

namespace attnkit::gpu::sm90 {

/// Carries a block's segments from one warp to the others, which then need no registers for the
/// schedule.
class SegmentQueue {
 public:
  ATTNKIT_DEVICE void init(int taking_warps) { ring_.init(1, taking_warps); }

  template <bool kPlain>
  ATTNKIT_DEVICE void deal(const DecodeParams& params, const DecodeSchedule::Share& share) {
    RingWriter slots(ring_);
    const auto announce = [&](const Segment& segment) {
      slots.fill(0, [&](int stage, Mbarrier&) { segments_[stage] = segment; });
    };
    for_each_own_segment<kPlain>(params, share, lane_index() == 0, announce);
    announce({.part = -1});
  }

  template <class Compute>
  ATTNKIT_DEVICE void take(Compute compute) {
    for (RingReader slots(ring_);; slots.release()) {
      const Segment& segment = segments_[slots.acquire()];
      if (uniform(segment.part) < 0) return;
      compute(segment, Range{uniform(segment.tiles.begin), uniform(segment.tiles.end)});
    }
  }

 private:
  Ring<2> ring_;
  Segment segments_[2];
};

}  // namespace attnkit::gpu::sm90
