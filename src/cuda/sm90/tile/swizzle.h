// The 128-byte swizzle. A tile is cut into panels of 64 columns; within each row of a panel, the
// 16-byte chunks are permuted by the row number so that no column of chunks shares a bank.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace attnkit::gpu::sm90 {

inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;
/// The pattern repeats after 8 rows, and tiles are aligned to that.
inline constexpr int kSwizzleBytes = 8 * kPanelRowBytes;

template <int kRows>
struct SwizzledLayout {
  static_assert(kRows % 8 == 0);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  /// In bytes.
  ATTNKIT_HOST_DEVICE static constexpr int offset(unsigned row, unsigned column) {
    return static_cast<int>(column / kPanelColumns * kPanelBytes + row * kPanelRowBytes +
                            ((column % kPanelColumns * 2) ^ (row % 8 * 16)));
  }

  /// wgmma's description of the matrix that starts `offset` bytes after `address`. Fields count
  /// 16 bytes: the start, the distance between panels, the distance between groups of 8 rows.
  ATTNKIT_HOST_DEVICE static constexpr std::uint64_t descriptor(std::uint32_t address, int offset) {
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
    constexpr std::uint32_t kWithinBlock = 0x3FFFF;  // higher bits number a cluster's blocks
    const std::uint32_t low =
        (address & kWithinBlock) / 16 + (offset / 16 + (kPanelBytes / 16 << 16));
    return kSwizzle128 | std::uint64_t{kSwizzleBytes / 16} << 32 | low;
  }
};

}  // namespace attnkit::gpu::sm90
