// Counter-based dropout: any backend can regenerate any element's draw, in any order.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace attnkit {

/// A weight is dropped when its draw, of 16 bits, is below this. `probability` is in [0, 1).
ATTNKIT_HOST_DEVICE std::uint32_t dropout_threshold(double probability) {
  constexpr std::uint32_t kDraws = 1U << 16;
  const auto nearest = static_cast<std::uint32_t>(probability * 2 * kDraws + 1) / 2;
  return min_of(nearest, kDraws - 1);
}

/// The draws of rows {r, r + 8} by keys {j, j + 1, j + 8, j + 9}, which is what a GPU thread holds
/// of 16 x 16 scores.
struct DropoutPatch {
  std::uint32_t pairs[2][2];  ///< [key is past j + 1][row is r + 8], the even key in the low half

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t draw(std::uint32_t row, std::uint32_t key) const {
    const std::uint32_t near = (row & 8) != 0 ? pairs[0][1] : pairs[0][0];
    const std::uint32_t far = (row & 8) != 0 ? pairs[1][1] : pairs[1][0];
    return ((key & 8) != 0 ? far : near) >> key % 2 * 16 & 0xFFFF;
  }
};

/// The draws of one head of one sequence, by Philox-4x32-7. The seed is part of the counter, so
/// that the round keys are constants and take no registers.
class DropoutStream {
 public:
  DropoutStream() = default;

  ATTNKIT_HOST_DEVICE DropoutStream(std::uint64_t seed, std::uint32_t sequence, std::uint32_t head)
      : id_(seed + (std::uint64_t{sequence} << 32 | head) * kScatter) {}

  /// The patch that holds this element. Both count from the start of their sequence.
  [[nodiscard]] ATTNKIT_HOST_DEVICE DropoutPatch patch(std::uint32_t row, std::uint32_t key) const {
    std::uint32_t a = key & ~9U, b = row & ~8U;
    auto c = static_cast<std::uint32_t>(id_), d = static_cast<std::uint32_t>(id_ >> 32);
    for (std::uint32_t round = 0; round < 7; ++round) {
      const Product from_a = multiply(0xD2511F53, a), from_c = multiply(0xCD9E8D57, c);
      a = from_c.high ^ b ^ round * 0x9E3779B9, b = from_c.low;
      c = from_a.high ^ d ^ round * 0xBB67AE85, d = from_a.low;
    }
    return {{{a, b}, {c, d}}};
  }

 private:
  struct Product {
    std::uint32_t low, high;
  };

  ATTNKIT_HOST_DEVICE static Product multiply(std::uint32_t x, std::uint32_t y) {
#ifdef __CUDA_ARCH__
    return {x * y, __umulhi(x, y)};  // one instruction, where 64 bits would take two
#else
    return {x * y, static_cast<std::uint32_t>(std::uint64_t{x} * y >> 32)};
#endif
  }
  /// Odd and without pattern, so that the heads of nearby seeds do not meet.
  static constexpr std::uint64_t kScatter = 0xD1342543DE82EF95;

  std::uint64_t id_ = 0;
};

}  // namespace attnkit
