// Counter-based dropout: any backend can regenerate any element's draw, in any order.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace attnkit {

/// One Philox-4x32-7 block serves rows {r, r + 8} by keys {j, j + 8}, where r % 16 and j % 16 are
/// below 8. A GPU thread holds such a patch of the scores and of their transpose alike.
struct DropoutPatch {
  std::uint32_t draws[2][2];  ///< [row is r + 8][key is j + 8]
};

/// An element is dropped when its draw is below this. `probability` is in [0, 1).
ATTNKIT_HOST_DEVICE std::uint32_t dropout_threshold(double probability) {
  return static_cast<std::uint32_t>(probability * 4294967296.0);
}

/// `row` and `key` name the patch's first element and count from the start of their sequence.
ATTNKIT_HOST_DEVICE DropoutPatch dropout_patch(std::uint64_t seed, std::uint32_t sequence,
                                               std::uint32_t head, std::uint32_t row,
                                               std::uint32_t key) {
  std::uint32_t a = key, b = row, c = head, d = sequence;
  auto key_low = static_cast<std::uint32_t>(seed);
  auto key_high = static_cast<std::uint32_t>(seed >> 32);
  for (int round = 0; round < 7; ++round) {
    const std::uint64_t from_a = std::uint64_t{0xD2511F53} * a;
    const std::uint64_t from_c = std::uint64_t{0xCD9E8D57} * c;
    a = static_cast<std::uint32_t>(from_c >> 32) ^ b ^ key_low;
    b = static_cast<std::uint32_t>(from_c);
    c = static_cast<std::uint32_t>(from_a >> 32) ^ d ^ key_high;
    d = static_cast<std::uint32_t>(from_a);
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return {{{a, b}, {c, d}}};
}

}  // namespace attnkit
