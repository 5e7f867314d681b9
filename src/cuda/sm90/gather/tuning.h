// The tuning choices of the Hopper kernels over selected keys, with their reasons.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "cuda/gather/choice.h"
#include "cuda/runtime/queue.h"
#include "cuda/sm90/wide/tuning.h"

namespace attnkit::gpu::sm90 {

inline constexpr GatherStep kForwardStep{kWideRows, kMostTokensPerList, 1.08};

/// The scatter makes a step dearer. Where wide tokens select unlike keys, sharing a list would cost
/// the backward a tenth more, for the scores that it saves.
constexpr GatherStep backward_step(Dims dims) {
  if (key_dim(dims) > 256) return {kWideRows, 1, 2.0};
  return {kWideRows, kMostTokensPerList, dims == Dims::k128 ? 2.3 : 1.5};
}

/// Waiting for each other pays where whole waves of lists read one head, and it outgrows L2. Wide
/// heads and the backward are bound by other things, and never wait.
inline bool starts_in_waves(const Lists& lists, const TensorView& k, const TensorView& v,
                            const DeviceInfo& device) {
  const std::int64_t sequences = max_of(lists.sequences.count, 1);
  const std::int64_t keys = lists.cache.lengths.data != nullptr
                                ? lists.cache.max_k_len
                                : k.shape[0] * k.shape[1] / sequences;
  return lists.range.size() >= sequences * lists.per_token * device.multiprocessors &&
         keys * (k.shape[3] + v.shape[3]) * size_of(k.dtype) > device.l2_bytes;
}

/// One product sums over 16 heads.
inline constexpr int kDepthOfSavedRows = 16;

/// Each turn takes all sums of dk and dv through L2 once, so it pays to have few.
/// A turn is whole `wave`s of lists, unless there is no room for one.
inline int lists_per_turn(const TensorView& q, std::int64_t bytes_per_list, int wave) {
  constexpr std::int64_t kFewest = std::int64_t{300} << 20, kMost = std::int64_t{1200} << 20;
  const std::int64_t wanted = max_of(q.elements() * size_of(q.dtype), wave * bytes_per_list);
  const auto room = static_cast<int>(clamp_to(wanted, kFewest, kMost) / bytes_per_list);
  return room >= wave ? room / wave * wave : max_of(room, 1);
}

/// Atomic additions that miss L2 run at half the rate. Lists are sorted, so the same range of all
/// their steps meets about the same keys. A range must outlast the loading of its q and d_out,
/// and long ones would leave the last blocks of a turn running alone.
inline int scatter_ranges(std::int64_t bytes_of_sums, int steps, const DeviceInfo& device) {
  constexpr int kFewestSteps = 4, kMostSteps = 48;
  const std::int64_t wanted =
      max_of<std::int64_t>(ceil_div(bytes_of_sums, device.l2_bytes * 2 / 5), steps / kMostSteps);
  return static_cast<int>(clamp_to<std::int64_t>(wanted, 1, max_of(steps / kFewestSteps, 1)));
}

}  // namespace attnkit::gpu::sm90
