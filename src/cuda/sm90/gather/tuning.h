// The tuning choices of the Hopper backward over selected keys, with their reasons.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu::sm90 {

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
/// their steps meets about the same keys. A range must outlast the loading of its q and d_out.
inline int scatter_ranges(std::int64_t bytes_of_sums, int steps, const DeviceInfo& device) {
  constexpr int kFewestSteps = 4;
  const std::int64_t wanted = ceil_div(bytes_of_sums, device.l2_bytes * 2 / 5);
  return static_cast<int>(clamp_to<std::int64_t>(wanted, 1, max_of(steps / kFewestSteps, 1)));
}

}  // namespace attnkit::gpu::sm90
