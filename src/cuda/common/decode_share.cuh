// Each block of a decode finds its own share of the work, which saves a planning launch.
#pragma once

#include "cuda/common/decode_schedule.h"
#include "cuda/common/warp.cuh"

namespace attnkit::gpu {

/// For a plain schedule, whose sequences a warp holds one to a lane.
ATTNKIT_DEVICE DecodeSchedule::Share find_plain_share(const DecodeSchedule& schedule, int block) {
  static_assert(DecodeSchedule::kMaxPlainSequences == kWarpSize);
  const bool exists = lane_index() < schedule.queries.count;
  const int own = exists ? schedule.length_of(schedule.stretch<true>(lane_index())) : 0;
  const int quota = schedule.quota_for(__reduce_add_sync(kAllLanes, own));
  const int begin = block / schedule.team_size * quota;
  const bool precedes = sum_through_lane(own) <= begin;
  return {quota, __reduce_add_sync(kAllLanes, precedes ? own : 0),
          __popc(__ballot_sync(kAllLanes, precedes))};
}

template <int kThreads>
class ShareFinder {
 public:
  /// Lives in shared memory, and is called by the whole block.
  ATTNKIT_DEVICE const DecodeSchedule::Share& find(const DecodeSchedule& schedule) {
    const int count = schedule.queries.count, per_thread = ceil_div(count, kThreads);
    const int first = threadIdx.x * per_thread, end = min(first + per_thread, count);
    const auto length_of = [&](int index) { return schedule.length_of(schedule.stretch(index)); };
    std::int64_t own = 0;
    for (int index = first; index < end; ++index) own += length_of(index);

    const auto [before, total] = scan_.exclusive(own);
    const std::int64_t quota = schedule.quota_for(total);
    const std::int64_t begin = static_cast<int>(blockIdx.x) / schedule.team_size * quota;
    if (begin >= total && threadIdx.x == 0) share_ = {quota, total, count};
    if (before <= begin && begin < before + own) {
      DecodeSchedule::Share share{quota, before, first};
      for (; share.first_sequence < end - 1; ++share.first_sequence) {
        const std::int64_t next_start = share.sequence_start + length_of(share.first_sequence);
        if (next_start > begin) break;
        share.sequence_start = next_start;
      }
      share_ = share;
    }
    __syncthreads();
    return share_;
  }

 private:
  BlockScan<std::int64_t, kThreads> scan_;
  DecodeSchedule::Share share_;
};

}  // namespace attnkit::gpu
