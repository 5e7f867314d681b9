#include <gtest/gtest.h>

#include <cmath>

#include "core/elements.h"

namespace attnkit {
namespace {

/// Every finite positive value must decode as IEEE 754 says, and every midpoint round to even.
void check_format(int mantissa_bits, float (*widen)(std::uint16_t),
                  std::uint16_t (*narrow)(float)) {
  const int one = 1 << mantissa_bits, bias = (1 << (14 - mantissa_bits)) - 1;
  const int infinity = 0x8000 - one;
  const auto value_of = [&](int bits) {
    const int exponent = bits / one, mantissa = bits % one + (exponent > 0 ? one : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  for (int bits = 0; bits < infinity; ++bits) {
    const auto midpoint = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_EQ(widen(bits), value_of(bits));
    ASSERT_EQ(narrow(-widen(bits)), bits | 0x8000);
    ASSERT_EQ(narrow(std::nextafter(midpoint, 0.0F)), bits);
    ASSERT_EQ(narrow(midpoint), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(midpoint, INFINITY)), bits + 1);
  }
  EXPECT_EQ(widen(narrow(INFINITY)), INFINITY);
  EXPECT_TRUE(std::isnan(widen(narrow(bits_as<float>(0x7F800001)))));
}

TEST(Elements, Float16) { check_format(10, from_float16, to_float16); }
TEST(Elements, BFloat16) { check_format(7, from_bfloat16, to_bfloat16); }

TEST(Elements, Float8) {
  const auto value_of = [](int bits) {
    return std::ldexp(static_cast<float>(bits % 8 + (bits >= 8 ? 8 : 0)),
                      std::max(bits / 8, 1) - 10);
  };
  for (int bits = 0; bits < 0x7E; ++bits) {
    const float midpoint = (value_of(bits) + value_of(bits + 1)) / 2;
    ASSERT_EQ(from_float8(bits), value_of(bits));
    ASSERT_EQ(from_float8(bits | 0x80), -value_of(bits));
    ASSERT_EQ(to_float8(-value_of(bits)), bits | 0x80);
    ASSERT_EQ(to_float8(std::nextafter(midpoint, 0.0F)), bits);
    ASSERT_EQ(to_float8(midpoint), bits + bits % 2);
    ASSERT_EQ(to_float8(std::nextafter(midpoint, INFINITY)), bits + 1);
  }
  for (const float large : {448.0F, 465.0F, 1e30F, INFINITY}) {
    EXPECT_EQ(from_float8(to_float8(large)), 448);
    EXPECT_EQ(from_float8(to_float8(-large)), -448);
  }
  EXPECT_EQ(to_float8(bits_as<float>(0x7F800001)), 0x7F);
  EXPECT_TRUE(std::isnan(from_float8(0x7F)) && std::isnan(from_float8(0xFF)));
}

}  // namespace
}  // namespace attnkit
