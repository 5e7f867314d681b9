// Every tuning choice of the Hopper kernels, with its reason.
#pragma once

#include "cuda/common/workload.h"

namespace attnkit::gpu::sm90 {

/// Early enough to hide the claim and the kept tile's trip from memory, and late enough that work
/// still goes to whichever block is free first.
#ifndef AHEAD
#define AHEAD 2
#endif
inline constexpr int kClaimAheadSteps = AHEAD;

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
  bool staged = false;

  [[nodiscard]] constexpr int queries() const { return 64 * consumers; }
};

constexpr ForwardTuning forward_tuning(int dim, Features features) {
  const bool plain = features == Features::kPlain;
#ifdef TUNE_FORWARD
  TUNE_FORWARD
#endif
  if (dim == 64) return {.consumers = plain ? 3 : 2, .keys = 128, .stages = 3, .staged = true};
  if (dim == 128) return {.consumers = 2, .keys = 128, .staged = true};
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

struct DecodeTuning {
  int blocks_per_multiprocessor;
  int stages;
};

/// A second block computes while the first waits, and the stages fill the shared memory left.
constexpr DecodeTuning decode_tuning(int dim, bool fp8) {
#ifdef TUNE_DECODE
  TUNE_DECODE
#endif
  if (dim == 64) return {.blocks_per_multiprocessor = 2, .stages = fp8 ? 8 : 6};
  return {.blocks_per_multiprocessor = dim == 128 ? 2 : 1, .stages = fp8 ? 4 : 3};
}

}  // namespace attnkit::gpu::sm90
