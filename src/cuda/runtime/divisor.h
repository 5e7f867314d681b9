// Division by a number that the host knows. A GPU has no instruction for it, and the thirty that
// stand in for one delay the start of a short kernel.
#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.h"

namespace attnkit::gpu {

/// Acts as an int. It divides numbers that are not negative, by one multiplication.
class Divisor {
 public:
  Divisor() = default;

  /// Nothing may be divided by a `value` of 0.
  Divisor(int value)  // NOLINT(google-explicit-constructor)
      : value_(value),
        shift_(std::bit_width(max_of(value, 1) - 1U)),
        multiplier_(ceil_div(std::uint64_t{1} << (31 + shift_), max_of(value, 1))) {}

  ATTNKIT_HOST_DEVICE operator int() const {
    return value_;
  }  // NOLINT(google-explicit-constructor)

  ATTNKIT_HOST_DEVICE friend int operator/(int dividend, const Divisor& by) {
    const auto high =
        static_cast<std::uint32_t>(std::uint64_t{2U * dividend} * by.multiplier_ >> 32);
    return static_cast<int>(high >> by.shift_);
  }

  ATTNKIT_HOST_DEVICE friend std::int64_t operator/(std::int64_t dividend, const Divisor& by) {
    return dividend / by.value_;
  }

  ATTNKIT_HOST_DEVICE friend int operator%(int dividend, const Divisor& by) {
    return dividend - dividend / by * by.value_;
  }

 private:
  int value_ = 1;
  std::uint32_t shift_ = 0, multiplier_ = 1U << 31;
};

}  // namespace attnkit::gpu
