// What a call asks of a kernel beyond a band, and what a kernel is compiled for.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace attnkit::gpu {

/// A set of parts. A kernel compiled for a set has all of them on, and carries no code for the
/// others. The one for `kGeneral` looks at run time.
enum class Features : std::uint8_t {
  kPlain = 0,
  kMasked = 1,  ///< a planned mask
  kSoftcap = 2,
  kAlibi = 4,
  kDropout = 8,
  kKeyBias = 16,      ///< one value for each key
  kBias = 32,         ///< one for each score, in tiles that TMA can load
  kStridedBias = 64,  ///< any other
  kTinyUnit = 128,    ///< see `kSmallestUnit`
  kGeneral = 255,
};

ATTNKIT_HOST_DEVICE constexpr Features operator|(Features a, Features b) {
  return static_cast<Features>(static_cast<int>(a) | static_cast<int>(b));
}

ATTNKIT_HOST_DEVICE constexpr bool has_any(Features set, Features parts) {
  return (static_cast<int>(set) & static_cast<int>(parts)) != 0;
}

ATTNKIT_HOST_DEVICE constexpr bool is_within(Features set, Features parts) {
  return (set | parts) == parts;
}

inline constexpr Features kAnyBias = Features::kKeyBias | Features::kBias | Features::kStridedBias;

/// Kernels take a row's maximum before they turn scores into logits, and multiply hidden scores of
/// -inf. A smaller factor than this, such as a scale of 0, has to be applied first.
inline constexpr double kSmallestUnit = 1e-30;

}  // namespace attnkit::gpu
