// Every tuning choice of the Hopper kernels, with its reason.
#pragma once

#include "cuda/common/workload.h"

namespace attnkit::gpu::sm90 {

struct ForwardTuning {
  int consumers;  ///< warpgroups, of 64 queries each
  int keys;       ///< per step
  int stages = 2;
  int query_stages = 2;
  /// Consumers take turns at the tensor cores, so that one's softmax meets another's products.
  bool take_turns = true;
  bool skip_rescale = false;
  bool late_rescale = false;
  bool hold_wait = true;

  [[nodiscard]] constexpr int queries() const { return 64 * consumers; }
};

constexpr ForwardTuning forward_tuning(int dim, Features features) {
  const bool plain = features == Features::kPlain;
#ifdef TUNE_FORWARD
  TUNE_FORWARD
#endif
  if (dim == 64) return {.consumers = plain ? 3 : 2, .keys = 128, .stages = 3};
  if (dim == 128) return {.consumers = 2, .keys = 128};
  return {.consumers = 2, .keys = plain ? 80 : 64, .query_stages = 1, .take_turns = false};
}

struct BackwardTuning {
  int passing_rows;  ///< per step; two consumers keep 128 rows of the other axis
  /// One pass makes dq, dk and dv. Otherwise each takes a pass of its own.
  bool fused = true;
  int stages = 2;
  int query_sum_stages = 2;
  bool early_dv = false;
};

inline constexpr int kBackwardKeptRows = 128;

constexpr BackwardTuning backward_tuning(int dim, Features features) {
  const bool plain = features != Features::kModified;
#ifdef TUNE_BACKWARD
  TUNE_BACKWARD
#endif
  if (dim == 64) return {.passing_rows = 128};
  if (dim == 128) return {.passing_rows = 64, .early_dv = plain};
  return {.passing_rows = 64, .fused = false};
}

}  // namespace attnkit::gpu::sm90
