// exp and tanh on vectors, to a few units in the last place. NaN gives NaN.
#pragma once

#include "cpu/simd/vector.h"

namespace attnkit::cpu::ATTNKIT_ISA {

template <class T>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  static constexpr int kMantissaBits = 23, kExponentBias = 127;
  /// The minimax fit of (2^r - 1) / r on [-1/2, 1/2], highest power first.
  static constexpr float kSeries[] = {0.0013333538F, 0.0096662454F, 0.055505004F, 0.24022351F,
                                      0.69314712F};
};

template <>
struct ExpConstants<double> {
  static constexpr int kMantissaBits = 52, kExponentBias = 1023;
  /// The Taylor series of (2^r - 1) / r, highest power first: ln(2)^n / n!.
  static constexpr double kSeries[] = {
      1.3691488853904128e-12, 2.5678435993488206e-11, 4.4455382718708116e-10, 7.054911620801123e-09,
      1.01780860092397e-07,   1.321548679014431e-06,  1.5252733804059841e-05, 0.0001540353039338161,
      0.0013333558146428443,  0.009618129107628477,   0.05550410866482158,    0.24022650695910072,
      0.6931471805599453};
};

consteval double two_to_the(int exponent) {
  return exponent == 0 ? 1 : 2 * two_to_the(exponent - 1);
}

/// e^x = power * (one + fraction), where `one` is a power of two.
template <class T>
struct ExpParts {
  Vec<T> power;
  T one;
  Vec<T> fraction;
};

/// For x whose exponential is finite. `power` is exactly 0 where that is 2^-kDepth or less, -inf
/// included: it is scaled so as to underflow there.
template <class T, int kDepth = ExpConstants<T>::kExponentBias>
ATTNKIT_INLINE ExpParts<T> exp_parts(Vec<T> x) {
  using Constants = ExpConstants<T>;
  constexpr auto kLog2E = static_cast<T>(1.4426950408889634);
  constexpr auto kOne = static_cast<T>(two_to_the(Constants::kExponentBias - kDepth));
  // Adding this rounds to an integer and leaves it, biased as an exponent, in the low bits.
  constexpr T kRounder = static_cast<T>(3ULL << (Constants::kMantissaBits - 1)) + kDepth;
  x = max(splat<T>(-kDepth / kLog2E), x);
  const Vec<T> rounded = x * kLog2E + kRounder;
  const Vec<T> remainder = x * kLog2E - (rounded - kRounder);
  Vec<T> series = splat<T>(Constants::kSeries[0] * kOne);
#pragma GCC unroll 16
  for (unsigned term = 1; term < sizeof(Constants::kSeries) / sizeof(T); ++term) {
    series = series * remainder + Constants::kSeries[term] * kOne;
  }
  return {bits_as<Vec<T>>(bits_as<Bits<T>>(rounded) << Constants::kMantissaBits), kOne,
          series * remainder};
}

template <class T, int kDepth = ExpConstants<T>::kExponentBias>
ATTNKIT_INLINE Vec<T> exp(Vec<T> x) {
  const auto [power, one, fraction] = exp_parts<T, kDepth>(x);
  return power * (fraction + one);
}

/// Goes through e^x - 1, which keeps its relative accuracy near 0.
template <class T>
ATTNKIT_INLINE Vec<T> tanh(Vec<T> x) {
  const auto [power, one, fraction] = exp_parts<T>(max(x, -x) * -2);
  const Vec<T> less_one = power * fraction + (power * one - 1);
  const Vec<T> negative = less_one / (less_one + 2);
  return x < 0 ? negative : -negative;
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
