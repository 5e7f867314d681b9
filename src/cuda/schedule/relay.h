// A run is work that one block must do step by step, such as a scan. When runs outnumber the
// multiprocessors that are free, the last few would take a whole wave more.
//
// So a wave of runs is cut into two legs each, and the first leaves its state, the baton, for the
// second. The cuts are staggered, and the GPU starts blocks in this order as others end:
//
//   first legs, shortest first   |   whole runs   |   second legs, longest first
//
// Any number of multiprocessors then end together, and no second leg has long to wait. It cannot
// deadlock, as a block waits only for one that was started before it.
#pragma once

#include <cstdint>

#include "cuda/schedule/tiling.h"

namespace attnkit::gpu {

struct Leg {
  int run = 0;
  bool takes_baton = false, passes_baton = false;
};

struct Relay {
  /// So many neighbours are cut alike, as they share a cluster or what they read.
  static constexpr int kBundle = 4;

  std::int64_t runs = 0;
  int cut_runs = 0;
  int* flags = nullptr;  ///< a counter at 0 for each run that is cut, and one for all
  float* batons = nullptr;
  int baton_size = 0;

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t blocks() const { return runs + cut_runs; }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Leg leg_of(int block) const {
    return {static_cast<int>(block < runs ? block : block - runs), block >= runs, block < cut_runs};
  }

  /// Which of its run's `steps` a leg takes. That may be none, if there are fewer than two.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Range steps_of(const Leg& leg, int steps) const {
    if (!leg.takes_baton && !leg.passes_baton) return {0, steps};
    const int rank = leg.run / kBundle + 1, ranks = ceil_div(cut_runs, kBundle) + 1;
    const int cut = min_of(max_of(steps / ranks * rank + steps % ranks * rank / ranks, 1), steps);
    return leg.takes_baton ? Range{cut, steps} : Range{0, cut};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE float* baton_of(const Leg& leg) const {
    return batons + std::int64_t{leg.run} * baton_size;
  }
};

}  // namespace attnkit::gpu
