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

template <int kLanes, class T>
ATTNKIT_DEVICE T max_over(T x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    x = max(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
}

/// The sum over this lane and all below it.
template <class T>
ATTNKIT_DEVICE T sum_through_lane(T through) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, through, distance);
    if (lane_index() >= distance) through += before;
  }
  return through;
}

/// Prefix sums over a block. It lives in shared memory, and serves once.
template <class T, int kThreads>
class BlockScan {
 public:
  struct Sums {
    T before, total;
  };

  ATTNKIT_DEVICE Sums exclusive(T own) {
    const T through = sum_through_lane(own);
    if (lane_index() == kWarpSize - 1) warp_totals_[threadIdx.x / kWarpSize] = through;
    __syncthreads();
    Sums sums{through - own, 0};
    for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
      if (warp < threadIdx.x / kWarpSize) sums.before += warp_totals_[warp];
      sums.total += warp_totals_[warp];
    }
    return sums;
  }

 private:
  T warp_totals_[kThreads / kWarpSize];
};

/// For a next kernel launched with `pdl`, which must call `pdl_wait`.
ATTNKIT_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

ATTNKIT_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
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

/// Converts four fp8 e4m3 values to 16 bits, exactly.
template <class Element>
ATTNKIT_DEVICE uint2 widen_fp8(std::uint32_t bytes) {
#if __CUDA_ARCH__ >= 890
  const auto widen = [](std::uint16_t pair) {
    std::uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    if constexpr (std::is_same_v<Element, __half>) return halves;
    const float2 values = unpack<__half>(halves);
    return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
  };
  std::uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(bytes));
  return {widen(low), widen(high)};
#else
  // With its bits in the places of the wider type's, a value lacks only a power of two. A NaN then
  // reads as 480, which alone overflows when `kToTheEdge` multiplies it.
  constexpr bool kIsHalf = std::is_same_v<Element, __half>;
  constexpr std::uint32_t kBits = kIsHalf ? 0xBF80BF80 : 0x87F087F0;
  constexpr std::uint32_t kPower = kIsHalf ? 0x5C005C00 : 0x7B807B80;      // 2^8, 2^120
  constexpr std::uint32_t kToTheEdge = kIsHalf ? 0x58605860 : 0x7B0C7B0C;  // 140, 140 * 2^112
  const auto multiply_add = [](std::uint32_t a, std::uint32_t b, std::uint32_t c) {
    if constexpr (kIsHalf) {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    }
    return a;
  };
  const auto widen = [&](std::uint32_t with_signs) {
    asm("prmt.b32 %0, %1, 0, %0;" : "+r"(with_signs) : "r"(bytes));
    const std::uint32_t values = multiply_add(with_signs << (kIsHalf ? 7 : 4) & kBits, kPower, 0);
    return multiply_add(multiply_add(values, kToTheEdge, 0), 0, values);
  };
  return {widen(0x9180), widen(0xB3A2)};
#endif
}

/// The same for sixteen.
template <class Element>
ATTNKIT_DEVICE void widen_chunk(uint4 bytes, uint4& low, uint4& high) {
  const auto widen = [](std::uint32_t first, std::uint32_t second) {
    const uint2 a = widen_fp8<Element>(first), b = widen_fp8<Element>(second);
    return uint4{a.x, a.y, b.x, b.y};
  };
  low = widen(bytes.x, bytes.y);
  high = widen(bytes.z, bytes.w);
}

}  // namespace attnkit::gpu
