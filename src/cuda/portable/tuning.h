// Every tuning choice of the tiled kernels, with its reason. They were measured on an H100.
//
// In 16 bits, reading shared memory limits the speed. A warp with 32 rows uses what it reads twice
// as often as one with 16, but a thread has only 128 registers to spare for its results. In fp32
// the tensor cores are the limit, and the operands' parts need more registers.
#pragma once

#include "cuda/softmax/features.h"

namespace attnkit::gpu::portable {

/// What every GPU from compute capability 8.0 on can give a block.
inline constexpr int kMostSharedBytes = 99 * 1024;

/// Kernels are compiled for rows of 64, 128 and 256 columns. Narrower rows are filled with zeros.
inline constexpr int kWidestDim = 256;
constexpr int padded_dim(int dim) { return dim <= 64 ? 64 : dim <= 128 ? 128 : kWidestDim; }

/// Slices of one width keep the fp32 backward's registers and kept tiles the same at any head dim.
inline constexpr int kFloatSliceDim = 64;

/// Wider tiles leave no room for one of the bias.
constexpr bool stages_bias(int dim) { return dim <= 128; }

struct ForwardTuning {
  /// Small blocks drift apart, so that one's softmax meets another's products.
  static constexpr int kWarps = 4;

  int dim;
  int warp_queries;
  int keys;  ///< per step
  int blocks_per_multiprocessor = 2;

  [[nodiscard]] constexpr int queries() const { return kWarps * warp_queries; }
};

constexpr ForwardTuning forward_tuning(int element_bytes, int dim, Features variant) {
  // More keys gain 2% at most, and spill registers.
  if (element_bytes == 4) return {.dim = dim, .warp_queries = dim == 64 ? 32 : 16, .keys = 16};
  // Modifiers that are known only at run time need registers of their own.
  if (variant == Features::kGeneral)
    return {.dim = dim, .warp_queries = dim == 64 ? 32 : 16, .keys = 64};
  // The softmax takes as long as the products, so a third block pays for its few spills.
  if (dim == 64)
    return {.dim = dim, .warp_queries = 32, .keys = 64, .blocks_per_multiprocessor = 3};
  return {.dim = dim, .warp_queries = dim == 128 ? 32 : 16, .keys = 64};
}

struct BackwardTuning {
  int dim;
  int warps = 4;
  int warp_keys = 16;
  int slices = 1;  ///< this many warps share their keys, and take a slice of the columns each
  int queries;     ///< per step
  int strips = 1;  ///< a step's queries are scored in this many parts, to spare registers
  bool holds_keys = false, holds_values = false;  ///< in registers

  [[nodiscard]] constexpr int keys() const { return warps / slices * warp_keys; }
  /// Eight warps use up a multiprocessor's registers.
  [[nodiscard]] constexpr int blocks_per_multiprocessor() const { return 8 / warps; }
  /// A block that is alone has no other to compute while it loads, and needs a second stage.
  [[nodiscard]] constexpr int stages() const { return blocks_per_multiprocessor() == 1 ? 2 : 1; }
};

/// Long steps make large pieces of dq, which read less for each product.
constexpr BackwardTuning backward_tuning(int element_bytes, int dim, Features variant) {
  if (element_bytes == 4) {
    return {.dim = dim,
            .slices = dim / kFloatSliceDim,
            .queries = 4096 / dim,
            .strips = dim == 64 ? 2 : 1};
  }
  if (variant == Features::kGeneral && dim <= 128) {
    return {.dim = dim, .queries = 64, .strips = 2, .holds_keys = dim == 64, .holds_values = true};
  }
  if (dim == 64) return {.dim = dim, .warp_keys = 32, .queries = 64, .strips = 2};
  if (dim == 128) return {.dim = dim, .queries = 64, .strips = 2, .holds_values = true};
  // One warp cannot hold whole rows of dk and dv. Four warps would double the additions to dq.
  return {
      .dim = dim, .warps = 8, .slices = 2, .queries = 16, .holds_keys = true, .holds_values = true};
}

/// With fewer blocks for each place on the GPU, the last ones would run while most of it is idle.
inline constexpr int kFewestWaves = 4;

/// The queries in a tile of the statistics and of the sums of dq. Every step divides it.
inline constexpr int kQueriesPerSlot = 64;

/// An ordered backward has a counter for each warp's piece of each step's dq.
inline constexpr int kTurnsPerSlot = 32;

}  // namespace attnkit::gpu::portable
