// How a block gets its parts of a PrefillSchedule.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

/// Calls `visit(segment)` for each part that the block wins: from its own queue, and then from the
/// other. Numbers only rise within a queue, so the search for their entries goes on where it was.
/// Whole warps call it, and `claim(counter)` gives them all the counter's next number.
template <class Claim, class Visit>
ATTNKIT_DEVICE void claim_segments(const DecodeParams& params, const PrefillSchedule& schedule,
                                   Claim claim, Visit visit) {
  const DecodeSchedule& call = params.schedule;
  PrefillSchedule::Plan& plan = *schedule.plan;
  const int own_queue = blockIdx.x < plan.memory_bound_blocks ? PrefillSchedule::kMemoryBound : 0;
#pragma unroll 1
  for (int turn = 0; turn < PrefillSchedule::kQueues; ++turn) {
    const int queue = own_queue ^ turn;
    for (int at = 0;;) {
      const int number = claim(&plan.next_number[queue]);
      if (number >= plan.end_number[queue]) break;
      for (int passed = kWarpSize; passed == kWarpSize; at += passed) {
        const int next = at + 1 + lane_index();
        passed = __popc(__ballot_sync(
            kAllLanes, next < plan.entries && schedule.entries[next].first_number <= number));
      }
      Segment segment = schedule.segment_of(call, schedule.entries[at], number);
      if (segment.parts.count > 1 && lane_index() == 0) {
        params.partials.records[segment.parts.slot(segment.part)] = segment.parts;
      }
      segment.faulty = call.is_faulty(call.entry(segment.parts.unit.sequence.index));
      visit(segment);
    }
  }
}

}  // namespace attnkit::gpu
