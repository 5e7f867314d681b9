// Every tuning choice of the portable scans, with its reason. They were measured on an H100.
//
// A chunk is 16 tokens: one warp then prepares it alone, inverse included, and next to no product
// is spent on pairs of tokens. A stage is the few chunks that a block loads and prepares at once.
// It loads while another block computes. Having L2 fetch the next stage meanwhile gained nothing.
// Gates for each channel go straight into registers, and there it gains up to 5%.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace attnkit::gpu::portable {

/// Of the products' operands. Sums and states are fp32 in all.
enum class Precision : std::uint8_t {
  kBFloat16,
  kTf32,     ///< the digits of fp16 in the range of fp32, so that no state or weight overflows
  kFloat32,  ///< three TF32 products for each
};

inline constexpr int kChunk = 16;
inline constexpr int kWidestScanDim = 256;

/// The backward takes the tokens between two snapshots in one of two ways. Pairing all of them
/// takes a quarter of the instructions of sweeping with a state, but needs one gate for all
/// channels, a short span, and room for q and k.
constexpr bool takes_all_pairs(Precision precision, bool gates_channels, int dim) {
  return precision == Precision::kBFloat16 && !gates_channels && dim <= 128;
}

inline constexpr int kPairedSpan = 64, kSweptSpan = 256;

struct ScanTuning {
  static constexpr int kWarps = 4;

  Precision precision;
  bool gates_channels;
  int dim;
  /// Of a block's state. With 128, a warp uses what it reads of q and k twice.
  int columns;

  /// Three tiles of q and k, of 16 KB each, leave room for a second block.
  [[nodiscard]] constexpr int chunks() const {
    return min_of((precision == Precision::kBFloat16 ? 512 : 256) / dim, kWarps);
  }

  [[nodiscard]] constexpr int blocks_per_multiprocessor() const {
    if (precision != Precision::kBFloat16 || dim * columns > 128 * 64) return 2;
    return dim == 64 && !gates_channels ? 4 : 3;
  }
};

struct SweepTuning {
  Precision precision;
  bool gates_channels;
  int dim;
  int columns;  ///< of the values, in one sweep

  /// Each has 16 channels.
  [[nodiscard]] constexpr int warps() const { return dim / 16; }

  [[nodiscard]] constexpr int chunks() const {
    return precision == Precision::kBFloat16 || dim == 64 ? 2 : 1;
  }

  /// Gates for each channel, and fp32, need more than 128 registers.
  [[nodiscard]] constexpr int blocks_per_multiprocessor() const {
    const bool is_light = !gates_channels && precision != Precision::kFloat32;
    return max_of((is_light ? 16 : 8) / warps(), 1);
  }
};

}  // namespace attnkit::gpu::portable
