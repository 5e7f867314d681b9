// Lane-level building blocks.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <limits>
#include <type_traits>

#define ATTNKIT_DEVICE __device__ __forceinline__

namespace attnkit::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = ~0U;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.4426950408889634F;

ATTNKIT_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

/// Tells the compiler that all lanes hold the same value, so that it can use uniform registers.
ATTNKIT_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

ATTNKIT_DEVICE int highest_bit(std::uint32_t bits) { return 31 - __clz(bits); }

ATTNKIT_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

ATTNKIT_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Reductions over aligned groups of `kLanes` lanes.
template <int kLanes>
ATTNKIT_DEVICE float sum_over(float x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

template <int kLanes>
ATTNKIT_DEVICE float max_over(float x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
}

/// Transposes the 32 x 32 bit matrix of which each lane holds a row.
ATTNKIT_DEVICE std::uint32_t transpose_bits(std::uint32_t row) {
  std::uint32_t low_blocks = 0x0000FFFF;
#pragma unroll
  for (int size = 16; size > 0; size /= 2, low_blocks ^= low_blocks << size) {
    const std::uint32_t other = __shfl_xor_sync(kAllLanes, row, size);
    row = (lane_index() & size) ? (row & ~low_blocks) | (other >> size & low_blocks)
                                : (row & low_blocks) | (other << size & ~low_blocks);
  }
  return row;
}

/// Rounds two values into one register, the first in its low half.
template <class Element>
ATTNKIT_DEVICE std::uint32_t pack(float first, float second) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<Element, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class Element>
ATTNKIT_DEVICE float2 unpack(std::uint32_t pair) {
  if constexpr (std::is_same_v<Element, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

}  // namespace attnkit::gpu
