// Which sequences count as short, and why.
#pragma once

#include <cstdint>

#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {

inline constexpr int kMostShortWarps = 8, kWidestShortDim = 128;

/// The most keys at which two blocks fit a multiprocessor, so that one loads while the other
/// computes. Each warp reads all of them from shared memory, which bounds longer sequences anyway.
constexpr int most_short_keys(int dim, bool backward) {
  return (dim <= 64 ? 256 : 128) / (backward ? 2 : 1);
}

/// The longest side of a sequence that the short kernels take, or 0 if the call has none for them.
/// Only an unpacked forward may have more queries.
inline int short_limit(const AttentionProblem& problem, bool backward) {
  // With fewer (sequence, head) pairs, each has a multiprocessor to itself in any kernel.
  constexpr int kFewestLines = 64;
  const int dim = kernel_dims(problem).qk, sequences = problem.sequences();
  if (dim > kWidestShortDim || std::int64_t{sequences} * problem.heads() < kFewestLines) return 0;
  if (problem.q_len() == 0 || problem.k_len() == 0) return 0;
  const int most = most_short_keys(dim, backward),
            longer = max_of(problem.q_len(), problem.k_len());
  if (!problem.packing) {
    const int length = backward ? longer : problem.k_len();
    return length <= most ? round_up(length, kSlabRows) : 0;
  }
  // The host knows only the mean length. A wider limit leaves fewer sequences to the tiles, but
  // takes shared memory from every block.
  const int mean = ceil_div(longer, sequences);
  const int limit = mean <= kSlabRows ? 32 : mean <= 64 ? 64 : 128;
  return problem.mask.empty() && mean <= limit && limit <= most ? limit : 0;
}

}  // namespace attnkit::gpu::sm90
