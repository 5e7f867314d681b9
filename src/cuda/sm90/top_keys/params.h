// What the Hopper indexer's host and device code share.
#pragma once

#include "cuda/runtime/rows.h"
#include "cuda/sm90/tile/tensor_map.h"
#include "cuda/top_keys/kernels.h"

namespace attnkit::gpu::sm90 {

struct RankTuning {
  int warpgroups;
  int columns;  ///< of each warpgroup, one for each padded head of its tokens
  int stages, blocks_per_multiprocessor, shortest_strip;

  [[nodiscard]] constexpr int tokens(int heads) const { return warpgroups * columns / heads; }
};

/// Many queries are bound by the tensor cores. The widest product reads the least shared memory,
/// and 512 columns need only 8 bytes of keys a cycle from L2.
/// Few queries are bound by memory, so two narrow blocks keep 96 KB of keys in flight.
constexpr RankTuning rank_tuning(int heads, bool few_queries) {
  if (few_queries) return {1, max_of(heads, 64), heads > 64 ? 4 : 5, 2, 4};
  return {2, 256, 4, 1, 8};
}

struct RankParams {
  TensorMap k;
  Rows q, weights;
  DType weight_dtype;
  int heads, padded_heads;
  bool few_queries;
  TopKeysPass pass;
};

void launch_ranks(const RankParams& params, DType dtype, Queue& queue);

}  // namespace attnkit::gpu::sm90
