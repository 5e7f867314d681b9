// Each block of a decode finds its own share of the work, which saves a planning launch.
#pragma once

#include "cuda/decode/schedule.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

/// Reads that L2 drops first spare the rest of it, and are 5% faster. Over longer ones than this,
/// that policy costs up to 4% of the bandwidth.
ATTNKIT_DEVICE bool reads_much(const DecodeSchedule::Share& share, int bytes_per_tile) {
  constexpr int kMostBytes = 3 << 19;
  return share.quota * bytes_per_tile > kMostBytes;
}

/// Whether other units read the same keys.
ATTNKIT_DEVICE bool shares_keys(const DecodeSchedule& schedule, const Unit& unit) {
  return unit.sequence.q_len * schedule.group > kUnitRows;
}

/// For a plain schedule, by one warp. Its lanes first take runs of sequences, and then, if those
/// were longer than one, the sequences of the run that was found.
ATTNKIT_DEVICE DecodeSchedule::Share find_plain_share(const DecodeSchedule& schedule, int block) {
  static_assert(DecodeSchedule::kMaxPlainSequences <= kWarpSize * kWarpSize);
  const int count = schedule.queries.count;
  int quota = 0, start = 0, first = 0;
#pragma unroll 1
  for (int run = ceil_div(count, kWarpSize);; run = 1) {
    const int own_first = first + lane_index() * run;
    int own = 0;
#pragma unroll 1
    for (int index = own_first; index < min(own_first + run, count); ++index) {
      own += schedule.length_of(schedule.stretch<true>(index));
    }
    if (quota == 0) quota = schedule.quota_for(__reduce_add_sync(kAllLanes, own));
    const bool precedes = start + sum_through_lane(own) <= block / schedule.team_size * quota;
    start += __reduce_add_sync(kAllLanes, precedes ? own : 0);
    first += __popc(__ballot_sync(kAllLanes, precedes)) * run;
    if (run <= 1) return {quota, start, first};
  }
}

template <int kThreads>
class ShareFinder {
 public:
  /// Lives in shared memory, and is called by the whole block.
  ATTNKIT_DEVICE const DecodeSchedule::Share& find(const DecodeSchedule& schedule, int block) {
    const int count = schedule.queries.count, per_thread = ceil_div(count, kThreads);
    const int first = threadIdx.x * per_thread, end = min(first + per_thread, count);
    const auto length_of = [&](int index) { return schedule.length_of(schedule.stretch(index)); };
    std::int64_t own = 0;
    for (int index = first; index < end; ++index) own += length_of(index);

    const auto [before, total] = scan_.exclusive(own);
    const std::int64_t quota = schedule.quota_for(total);
    const std::int64_t begin = block / schedule.team_size * quota;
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

  /// The same for a plain schedule.
  ATTNKIT_DEVICE const DecodeSchedule::Share& find_plain(const DecodeSchedule& schedule,
                                                         int block) {
    if (threadIdx.x < kWarpSize) share_ = find_plain_share(schedule, block);
    __syncthreads();
    return share_;
  }

 private:
  BlockScan<std::int64_t, kThreads> scan_;
  DecodeSchedule::Share share_;
};

}  // namespace attnkit::gpu
