// Reads and writes single elements of arrays whose dtype is known only at run time.
#pragma once

#include <cstdint>
#include <cstring>

#include "attnkit/tensor.h"
#include "core/host_device.h"

namespace attnkit {

template <class To, class From>
ATTNKIT_HOST_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

ATTNKIT_HOST_DEVICE float from_bfloat16(std::uint16_t bits) {
  return bits_as<float>(std::uint32_t{bits} << 16);
}

/// Rounds to nearest, ties to even.
ATTNKIT_HOST_DEVICE std::uint16_t to_bfloat16(float value) {
  const auto bits = bits_as<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
  return static_cast<std::uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

ATTNKIT_HOST_DEVICE float from_float16(std::uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const std::uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  const float value = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F
                                        : bits_as<float>((magnitude << 13) + (rebias << 23));
  return (bits & 0x8000) != 0 ? -value : value;
#endif
}

/// Rounds to nearest, ties to even.
ATTNKIT_HOST_DEVICE std::uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const std::uint32_t bits = bits_as<std::uint32_t>(value) & 0x7FFFFFFF;
  const auto magnitude = bits_as<float>(bits);
  std::uint32_t rounded = 0x7E00;
  if (magnitude < 0x1p-14F) {
    // Floats near one half are spaced as fp16's subnormals are, so the addition rounds for us.
    rounded = bits_as<std::uint32_t>(magnitude + 0.5F) - bits_as<std::uint32_t>(0.5F);
  } else if (bits <= 0x7F800000) {
    rounded = min_of((bits - ((127U - 15) << 23) + 0xFFF + (bits >> 13 & 1)) >> 13, 0x7C00U);
  }
  return static_cast<std::uint16_t>(rounded | (bits_as<std::uint32_t>(value) >> 16 & 0x8000));
#endif
}

/// fp8 e4m3 has no infinities, and its only NaNs are 0x7F and 0xFF.
ATTNKIT_HOST_DEVICE float from_float8(std::uint8_t bits) {
  const std::uint32_t magnitude = bits & 0x7FU;
  std::uint32_t widened = (magnitude << 20) + ((127U - 7) << 23);
  if (magnitude < 8) widened = bits_as<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-9F);
  if (magnitude == 0x7F) widened = 0x7FC00000;
  return bits_as<float>(widened | (bits & 0x80U) << 24);
}

/// Rounds to nearest, ties to even. Anything beyond 448, infinity included, becomes 448.
ATTNKIT_HOST_DEVICE std::uint8_t to_float8(float value) {
  constexpr std::uint32_t kSmallestNormal = (127U - 6) << 23;
  const std::uint32_t bits = bits_as<std::uint32_t>(value) & 0x7FFFFFFF;
  std::uint32_t rounded = 0x7F;
  if (bits < kSmallestNormal) {
    // Floats near 2^14 are spaced as fp8's subnormals are, so the addition rounds for us.
    rounded =
        bits_as<std::uint32_t>(bits_as<float>(bits) + 0x1p14F) - bits_as<std::uint32_t>(0x1p14F);
  } else if (bits <= 0x7F800000) {
    rounded = min_of((bits - ((127U - 7) << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20, 0x7EU);
  }
  return static_cast<std::uint8_t>(rounded | (bits_as<std::uint32_t>(value) >> 24 & 0x80));
}

/// `dtype` is a floating-point type and `Real` is float or double. Offsets count elements.
template <class Real>
ATTNKIT_HOST_DEVICE Real read_real(const void* data, DType dtype, std::int64_t offset) {
  switch (dtype) {
    case DType::kFloat8E4M3:
      return from_float8(static_cast<const std::uint8_t*>(data)[offset]);
    case DType::kFloat16:
      return from_float16(static_cast<const std::uint16_t*>(data)[offset]);
    case DType::kBFloat16:
      return from_bfloat16(static_cast<const std::uint16_t*>(data)[offset]);
    case DType::kFloat32:
      return static_cast<const float*>(data)[offset];
    default:
      return static_cast<Real>(static_cast<const double*>(data)[offset]);
  }
}

template <class Real>
ATTNKIT_HOST_DEVICE void write_real(void* data, DType dtype, std::int64_t offset, Real value) {
  switch (dtype) {
    case DType::kFloat8E4M3:
      static_cast<std::uint8_t*>(data)[offset] = to_float8(static_cast<float>(value));
      break;
    case DType::kFloat16:
      static_cast<std::uint16_t*>(data)[offset] = to_float16(static_cast<float>(value));
      break;
    case DType::kBFloat16:
      static_cast<std::uint16_t*>(data)[offset] = to_bfloat16(static_cast<float>(value));
      break;
    case DType::kFloat32:
      static_cast<float*>(data)[offset] = static_cast<float>(value);
      break;
    default:
      static_cast<double*>(data)[offset] = value;
  }
}

/// `dtype` is int32 or int64.
ATTNKIT_HOST_DEVICE std::int64_t read_index(const void* data, DType dtype, std::int64_t offset) {
  return dtype == DType::kInt32 ? static_cast<const std::int32_t*>(data)[offset]
                                : static_cast<const std::int64_t*>(data)[offset];
}

/// An index forced into [0, limit], so that no value can lead a kernel out of bounds.
ATTNKIT_HOST_DEVICE int clamp_index(std::int64_t index, int limit) {
  return static_cast<int>(clamp_to<std::int64_t>(index, 0, limit));
}

}  // namespace attnkit
