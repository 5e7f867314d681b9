// Which sequences count as short, and why.
#pragma once

#include <cstdint>

#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {

inline constexpr int kMostShortWarps = 8, kWidestShortDim = 128;

/// The most keys at which two blocks fit a multiprocessor, so that one loads while the other
/// computes. At head dim 128 the tiles' forward is the faster from 65 keys on.
constexpr int most_short_keys(int dim, bool backward) {
  if (dim <= 64) return backward ? 128 : 256;
  return backward || dim > 96 ? 64 : 128;
}

/// The longest side of a sequence that the short kernels take, or 0 if the call has none for them.
/// Only an unpacked forward may have more queries.
inline int short_limit(const AttentionProblem& problem, bool backward) {
  // With fewer (sequence, head) pairs, each has a multiprocessor to itself in any kernel.
  constexpr int kFewestLines = 64;

  const int dim = kernel_dims(problem).qk, sequences = problem.sequences();
  if (dim > kWidestShortDim || std::int64_t{sequences} * problem.heads() < kFewestLines) return 0;
  if (problem.q_len() == 0 || problem.k_len() == 0) return 0;
  // These kernels read a bias score by score, which only sequences below a tile's size can afford.
  const bool stages = has_any(features_of(problem),
                              backward ? Features::kBias : Features::kBias | Features::kKeyBias);
  const int most = stages ? 64 : most_short_keys(dim, backward),
            longer = max_of(problem.q_len(), problem.k_len());
  if (!problem.packing) {
    // Many queries over more keys than this are bound by arithmetic, which the tiles do better.
    const int few_keys = stages ? 32 : dim <= 64 ? 128 : 64;
    const bool fits = longer <= most || (!backward && problem.k_len() <= few_keys);
    return fits ? round_up(backward ? longer : problem.k_len(), kSlabRows) : 0;
  }
  // The host knows only the mean length. A wider limit leaves fewer sequences to the tiles, but
  // takes shared memory from every block.
  const int mean = ceil_div(longer, sequences);
  const int limit = mean <= kSlabRows ? 32 : mean <= 64 ? 64 : 128;
  return mean <= limit && limit <= most ? limit : 0;
}

/// How a forward's block is cut up. A team of threads takes a tile of queries at a time.
struct ShortShape {
  int rows;  ///< of a tile: 16 for a warp, or 64 for a warpgroup
  int key_tiles, query_tiles, teams;
  int query_blocks;  ///< for each head of each sequence
};

inline ShortShape short_shape(const AttentionProblem& problem, int limit) {
  const int queries = problem.packing ? limit : problem.q_len();
  // A warpgroup's products take a third of the instructions, once they have rows to work on.
  const int rows = queries > 32 ? 64 : kSlabRows, tiles = ceil_div(queries, rows);
  // A block reads its keys only once, but many small ones hide latency better.
  const int blocks = ceil_div(tiles * rows, limit > 128 ? 256 : 128);
  const int own = ceil_div(tiles, blocks);
  // Idle warps would only keep other blocks off the multiprocessor.
  const int busy = problem.packing ? ceil_div(problem.q_len(), problem.sequences() * rows) : own;
  // Where shared memory has room for only two blocks, each needs two warpgroups to fill the
  // multiprocessor.
  const bool is_large = limit > (kernel_dims(problem).qk <= 64 ? 128 : 64);
  const int teams = rows == kSlabRows ? busy : is_large ? 2 : 1;
  return {rows, ceil_div(limit, rows), own, clamp_to(teams, 1, own), blocks};
}

}  // namespace attnkit::gpu::sm90
