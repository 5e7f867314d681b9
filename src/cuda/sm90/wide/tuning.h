// Every tuning choice of the Hopper kernels for wide heads and for gathered keys, with its reason.
#pragma once

#include <cstdint>

#include "core/attention/problem.h"

namespace attnkit::gpu::sm90 {

/// Registers hold the result of only 64 rows at head dim 512, so every tile has that many.
inline constexpr int kWideRows = 64;

/// So few rows do too little with each byte for L2 to feed them. Blocks that read the same keys
/// therefore share each load. Clusters of 4 do not fill the GPU.
inline constexpr int kWideCluster = 2;

/// The head dims that the kernels are compiled for. The first two serve gathered keys alone. Values
/// have at most 512 columns, and those of `kLatents` are the start of their keys.
enum class Dims : std::uint8_t { k128, k256, k512, k576, kLatents };

constexpr int key_dim(Dims dims) {
  return dims == Dims::k128 ? 128 : dims == Dims::k256 ? 256 : dims == Dims::k512 ? 512 : 576;
}

constexpr int value_dim(Dims dims) { return min_of(key_dim(dims), 512); }

/// The narrowest that hold the arrays. The loads pad their rows with zeros.
inline Dims dims_of(const TensorView& k, const TensorView& v) {
  const std::int64_t dim = max_of(k.shape[3], v.shape[3]);
  if (dim <= 256) return dim <= 128 ? Dims::k128 : Dims::k256;
  if (starts_rows_of(v, k)) return Dims::kLatents;
  return dim <= 512 ? Dims::k512 : Dims::k576;
}

/// For each thread of the producers and of the two consumers.
struct WideRegisters {
  int producer = 40, first = 240, second = 224;
};

/// How many steps a block's walker may be ahead of its consumers. A list starts with three trips to
/// memory, one after another.
inline constexpr int kTilesAhead = 4, kListStepsAhead = 6;

}  // namespace attnkit::gpu::sm90
