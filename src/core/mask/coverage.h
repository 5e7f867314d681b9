// Sets of keys as bits: 32 keys to a word, or 32 cells of keys to a Coverage.
#pragma once

#include <cstdint>

#include "core/mask/band.h"

namespace attnkit {

inline constexpr int kKeysPerWord = 32;
/// Planners sort keys in cells of this many.
inline constexpr int kKeysPerCell = 64;
inline constexpr int kCellsPerCoverage = 32;
inline constexpr int kKeysPerCoverage = kKeysPerCell * kCellsPerCoverage;

/// The lowest `count` bits, for any count.
ATTNKIT_HOST_DEVICE std::uint32_t low_bits(int count) {
#ifdef __CUDA_ARCH__
  return __funnelshift_lc(~0U, 0, max_of(count, 0));
#else
  return count >= 32 ? ~0U : (1U << max_of(count, 0)) - 1;
#endif
}

/// Bit n says whether `range` holds `first + n`.
ATTNKIT_HOST_DEVICE std::uint32_t bits_of(Range range, int first) {
  return low_bits(range.end - first) & ~low_bits(range.begin - first);
}

/// For 32 cells: which may hold a visible key, and which surely hold nothing else.
struct Coverage {
  std::uint32_t any = 0, all = 0;

  ATTNKIT_HOST_DEVICE Coverage operator&(Coverage b) const { return {any & b.any, all & b.all}; }
  ATTNKIT_HOST_DEVICE Coverage operator|(Coverage b) const { return {any | b.any, all | b.all}; }
};

/// `keys` has no negative bound unless it is empty.
ATTNKIT_HOST_DEVICE Coverage coverage_of(Range keys, int first_cell) {
  if (keys.size() == 0) return {};
  return {bits_of({keys.begin / kKeysPerCell, ceil_div(keys.end, kKeysPerCell)}, first_cell),
          bits_of({ceil_div(keys.begin, kKeysPerCell), keys.end / kKeysPerCell}, first_cell)};
}

}  // namespace attnkit
