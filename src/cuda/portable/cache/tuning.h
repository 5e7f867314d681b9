// Every tuning choice of the kernels whose keys come row by row, with its reason. They were
// measured on an H100.
#pragma once

#include "core/attention/problem.h"

namespace attnkit::gpu::portable {

inline constexpr int kWideKeyDim = kMaxGpuDim, kWideValueDim = 512;

struct RowsTuning {
  int dim, v_dim;
  bool has_values_in_keys = false;
  int warps = 4;
  int slices = 1;  ///< this many warps share their rows, and take a slice of the columns each
  int warp_rows = 16;
  int keys, stages;
  int blocks_per_multiprocessor;
  /// Memory bounds it. So its copies carry a policy for L2, and it may merge its own parts.
  bool streams = false;

  [[nodiscard]] constexpr int rows() const { return warps / slices * warp_rows; }
  /// Or else they wait in shared memory.
  [[nodiscard]] constexpr bool holds_queries() const { return stages > 1; }
};

/// Steps of 16 KB. While one warp computes with one, the block's next are on their way.
constexpr RowsTuning decode_tuning(int dim, bool has_values_in_keys = false) {
  if (dim <= 128)
    return {.dim = dim,
            .v_dim = dim,
            .keys = 4096 / dim,
            .stages = 3,
            .blocks_per_multiprocessor = 3,
            .streams = true};
  if (dim == 256)
    return {.dim = dim,
            .v_dim = dim,
            .keys = 16,
            .stages = 4,
            .blocks_per_multiprocessor = 2,
            .streams = true};
  // Four warps share each 16 rows, or the first two would do all the work of a step with few heads.
  return {.dim = kWideKeyDim,
          .v_dim = kWideValueDim,
          .has_values_in_keys = has_values_in_keys,
          .warps = 8,
          .slices = 4,
          .keys = has_values_in_keys ? 32 : 16,
          .stages = 2,
          .blocks_per_multiprocessor = 1};
}

/// Two blocks keep memory busy, have more registers and leave fewer parts to merge. A third hides
/// the widening of fp8.
constexpr int decoding_blocks(const RowsTuning& tuning, bool is_fp8) {
  return min_of(tuning.blocks_per_multiprocessor, is_fp8 ? 3 : 2);
}

/// With more rows than that, latents are read half as often if the queries and the output take
/// nearly all registers.
inline constexpr int kWideRows = decode_tuning(kWideKeyDim).rows();
inline constexpr RowsTuning kManyLatentRows{.dim = kWideKeyDim,
                                            .v_dim = kWideValueDim,
                                            .has_values_in_keys = true,
                                            .warps = 8,
                                            .slices = 2,
                                            .keys = 16,
                                            .stages = 4,
                                            .blocks_per_multiprocessor = 1};

constexpr RowsTuning gather_tuning(int dim, bool has_values_in_keys = false) {
  RowsTuning tuning = decode_tuning(max_of(dim, 128), has_values_in_keys);
  tuning.streams = false;
  return tuning;
}

/// The tiles of the plain forward.
constexpr RowsTuning prefill_tuning(int dim, bool is_modified) {
  return {.dim = dim,
          .v_dim = dim,
          .warp_rows = dim == 256 || (is_modified && dim > 64) ? 16 : 32,
          .keys = 64,
          .stages = 1,
          .blocks_per_multiprocessor = 2};
}

}  // namespace attnkit::gpu::portable
