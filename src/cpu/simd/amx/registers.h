// AMX's eight tile registers. The compiler's intrinsics take no template argument for a register's
// number, and GCC's do not say that they read memory.
#pragma once

#include "cpu/simd/vector.h"

namespace attnkit::cpu::amx::tmm {

/// The layout that LDTILECFG reads. Every register has its full 16 lines of 64 bytes.
struct alignas(64) Configuration {
  std::uint8_t palette = 1, start_row = 0, reserved[14] = {};
  std::uint16_t line_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

inline void configure() {
  static constexpr Configuration kConfiguration;
  asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
}

inline void release() { asm volatile("tilerelease"); }

template <int kTo>
ATTNKIT_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTo));
}

/// `stride` is the bytes from one line to the next.
template <int kTo>
ATTNKIT_INLINE void load(const void* from, std::int64_t stride = kLineBytes) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTo) : "memory");
}

/// For lines that should not push others out of the L1 cache.
template <int kTo>
ATTNKIT_INLINE void stream(const void* from, std::int64_t stride = kLineBytes) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTo) : "memory");
}

template <int kFrom>
ATTNKIT_INLINE void store(void* to, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(kFrom) : "memory");
}

/// fp32 sums += left * right, both of bf16 pairs.
template <int kSums, int kLeft, int kRight>
ATTNKIT_INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(kRight), "i"(kLeft), "i"(kSums));
}

}  // namespace attnkit::cpu::amx::tmm
