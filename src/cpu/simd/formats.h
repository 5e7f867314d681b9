// How each storage format becomes a vector of arithmetic type `T`, and back.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/simd/vector.h"

namespace attnkit::cpu::ATTNKIT_ISA {

template <class T, class Real>
struct PlainFormat {
  using Element = Real;

  static ATTNKIT_INLINE Vec<T> widen(Vec<T, Real> stored) {
    return __builtin_convertvector(stored, Vec<T>);
  }
  static ATTNKIT_INLINE Vec<T, Real> narrow(Vec<T> value) {
    return __builtin_convertvector(value, Vec<T, Real>);
  }
};

/// A 16-bit format, converted one lane at a time.
template <class T, DType kDType>
struct ScalarFormat {
  using Element = std::uint16_t;

  static Vec<T> widen(Vec<T, Element> stored) {
    Vec<T> value{};
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const Element element = stored[lane];
      value[lane] = read_real<T>(&element, kDType, 0);
    }
    return value;
  }
  static Vec<T, Element> narrow(Vec<T> value) {
    Element elements[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) write_real<T>(elements, kDType, lane, value[lane]);
    return load_as<T, Element>(elements);
  }
};

template <class T>
struct BFloat16Format : ScalarFormat<T, DType::kBFloat16> {};

template <class T>
struct Float16Format : ScalarFormat<T, DType::kFloat16> {};

using Halves = Vec<float, std::uint16_t>;

template <>
struct BFloat16Format<float> {
  using Element = std::uint16_t;

  static ATTNKIT_INLINE Vec<float> widen(Halves stored) {
    // GCC splits the portable conversion into two halves.
#if defined(__AVX512F__)
    const auto bits = _mm512_maskz_cvtepu16_epi32(0xFFFF, bits_as<__m256i>(stored));
#elif defined(__AVX2__)
    const auto bits = _mm256_cvtepu16_epi32(bits_as<__m128i>(stored));
#else
    const auto bits = __builtin_convertvector(stored, Bits<float>);
#endif
    return bits_as<Vec<float>>(bits_as<Bits<float>>(bits) << 16);
  }
  static ATTNKIT_INLINE Halves narrow(Vec<float> value) {
    const auto bits = bits_as<Bits<float>>(value);
    const Bits<float> nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    const auto is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    return __builtin_convertvector(is_nan ? 0x7FC0 : nearest_even, Halves);
  }
};

#ifdef __AVX2__
template <>
struct Float16Format<float> {
  using Element = std::uint16_t;

#ifdef __AVX512F__
  static ATTNKIT_INLINE Vec<float> widen(Halves stored) {
    return _mm512_maskz_cvtph_ps(0xFFFF, bits_as<__m256i>(stored));
  }
  static ATTNKIT_INLINE Halves narrow(Vec<float> value) {
    return bits_as<Halves>(_mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static ATTNKIT_INLINE Vec<float> widen(Halves stored) {
    return _mm256_cvtph_ps(bits_as<__m128i>(stored));
  }
  static ATTNKIT_INLINE Halves narrow(Vec<float> value) {
    return bits_as<Halves>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
};
#endif

/// Calls `use(format)` with the format of a floating-point `dtype`.
template <class T, class Use>
ATTNKIT_INLINE void with_format(DType dtype, Use use) {
  switch (dtype) {
    case DType::kFloat16:
      return use(Float16Format<T>{});
    case DType::kBFloat16:
      return use(BFloat16Format<T>{});
    case DType::kFloat32:
      return use(PlainFormat<T, float>{});
    default:
      return use(PlainFormat<T, double>{});
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
