// Vectors as wide as the instruction set that this file is being compiled for.
//
// Code under simd/ may call only itself, intrinsics and always-inlined functions. Any other inline
// function, std:: ones included, would be emitted with these instructions, and the linker could
// hand that copy to a processor that lacks them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/elements.h"
#include "cpu/tile.h"

#define ATTNKIT_INLINE __attribute__((always_inline)) inline
#define ATTNKIT_INLINE_LAMBDA __attribute__((always_inline))

namespace attnkit::cpu::ATTNKIT_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / static_cast<int>(sizeof(T));

template <class Element, int kCount>
struct VectorOf {
  using Type [[gnu::vector_size(kCount * sizeof(Element))]] = Element;
};

/// As many `Element`s as a register holds `T`s.
template <class T, class Element = T>
using Vec = typename VectorOf<Element, kLanes<T>>::Type;

/// Unsigned integers as wide as `T`.
template <class T>
using Bits = Vec<T, std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;

template <class T>
inline constexpr T kInfinity = static_cast<T>(__builtin_inf());

template <class T, class Element>
ATTNKIT_INLINE Vec<T, Element> load_as(const void* from) {
  Vec<T, Element> vector;
  __builtin_memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <class T>
ATTNKIT_INLINE Vec<T> load(const T* from) {
  return load_as<T, T>(from);
}

template <class V>
ATTNKIT_INLINE void store(void* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof(vector));
}

template <class T>
ATTNKIT_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

/// 0, 1, 2 and so on.
template <class T>
ATTNKIT_INLINE Vec<T> lane_numbers() {
  Vec<T> lanes;
  for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = static_cast<T>(lane);
  return lanes;
}

/// `b` when either is NaN.
template <class V>
ATTNKIT_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

inline constexpr int kLineBytes = 64;

ATTNKIT_INLINE void prefetch_line(const void* address) {
  constexpr int kForReading = 0, kIntoL2 = 2;
  __builtin_prefetch(address, kForReading, kIntoL2);
}

/// Calls `visit(n)` for each n below `kCount` with no loop left, so that arrays stay in registers.
template <int kCount, class Visit>
ATTNKIT_INLINE void unrolled(Visit visit) {
#pragma GCC unroll 16
  for (int n = 0; n < kCount; ++n) visit(n);
}

/// Calls `visit(key, row)` for the first row of each vector in `extent`.
template <class T, class Visit>
ATTNKIT_INLINE void for_each_vector(Extent extent, Visit visit) {
  for (int row = 0; row < extent.rows; row += kLanes<T>) {
    for (int key = extent.keys.begin; key < extent.keys.end; ++key) visit(key, row);
  }
}

/// Calls `visit(part, column)` for each vector of a row in tiles, from element `begin` to `end`.
template <class T, class Visit>
ATTNKIT_INLINE void along_row(int begin, int end, Visit visit) {
  for (int part = begin / kTileSize, column = begin % kTileSize; part * kTileSize < end;
       ++part, column = 0) {
    const int last = min_of(end - part * kTileSize, kTileSize);
    for (; column < last; column += kLanes<T>) visit(part, column);
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
