#pragma once

#include <cstdint>
#include <type_traits>

// Marks logic that the CPU and GPU backends share. It is always inlined, so that copies compiled
// for different instruction sets never meet in the linker.
#ifdef __CUDACC__
#define ATTNKIT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ATTNKIT_HOST_DEVICE __attribute__((always_inline)) inline
#endif

// For loops that seldom run, but lie inside a kernel's main loop.
#ifdef __CUDA_ARCH__
#define ATTNKIT_DO_NOT_UNROLL _Pragma("unroll 1")
#else
#define ATTNKIT_DO_NOT_UNROLL
#endif

namespace attnkit {

template <class T>
ATTNKIT_HOST_DEVICE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ATTNKIT_HOST_DEVICE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class T>
ATTNKIT_HOST_DEVICE constexpr T clamp_to(T value, T low, T high) {
  return min_of(max_of(value, low), high);
}

/// For a non-negative `value`.
template <class T, class U>
ATTNKIT_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
ATTNKIT_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

/// Calls `use` with the choice that equals `value`, or else with the last, as an integral_constant.
template <auto kChoice, auto... kOthers>
auto with_constant(auto value, auto use) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (value != kChoice) return with_constant<kOthers...>(value, use);
  }
  return use(std::integral_constant<decltype(kChoice), kChoice>{});
}

/// Scatters evenly spaced values over 32 bits.
ATTNKIT_HOST_DEVICE constexpr std::uint32_t fibonacci_hash(std::uint64_t value) {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  return value * kGoldenRatio >> 32;
}

}  // namespace attnkit
