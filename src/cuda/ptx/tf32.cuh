// How floats pass through the tensor cores, which read only their first 11 significant bits.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

/// Which products of two floats' parts a sum takes, and in which order.
enum class Terms : std::uint8_t {
  kUsual,
  kAllOfRight,  ///< a weight of 1 gives the right side exactly
  kTransposed,  ///< k · q gets the bits of the usual q · k, which huge scores need
};

/// Floats as sums of TF32 values. Two keep all bits but the last, which is in `rest`.
template <int kCount>
struct Split {
  std::uint32_t high[kCount], low[kCount], rest[kCount];

  ATTNKIT_DEVICE explicit Split(const std::uint32_t* floats) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      high[i] = (floats[i] + kHalfUnit) & kTf32Bits;  // a NaN that this loses survives in `low`
      low[i] = difference(floats[i], high[i]);
      rest[i] = difference(low[i], low[i] & kTf32Bits);
    }
  }

 private:
  static constexpr std::uint32_t kTf32Bits = 0xFFFFE000, kHalfUnit = 0x1000;

  ATTNKIT_DEVICE static std::uint32_t difference(std::uint32_t a, std::uint32_t b) {
    return __float_as_uint(__uint_as_float(a) - __uint_as_float(b));
  }
};

}  // namespace attnkit::gpu
