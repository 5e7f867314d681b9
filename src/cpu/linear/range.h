// Whether a call of linear attention can do without subnormal numbers.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "cpu/arrays.h"

namespace attnkit::cpu::linear {

/// Every result is a sum of products of three operands. If each holds an element of ordinary size,
/// as its first usually is, what a flush loses lies far below the largest result's last bit.
template <class T>
bool may_flush(std::initializer_list<const TensorView*> operands) {
  constexpr double kOrdinary = sizeof(T) == sizeof(float) ? 0x1p-26 : 0x1p-300;
  return std::ranges::all_of(operands, [&](const TensorView* array) {
    for (std::int64_t row = 0; row < row_count(*array); ++row) {
      const std::byte* start = address_of(*array, row_index(*array, row));
      for (std::int64_t d = 0; d < array->shape[3]; ++d) {
        if (std::abs(read_real<T>(start, array->dtype, d * array->strides[3])) >= kOrdinary)
          return true;
      }
    }
    return false;
  });
}

}  // namespace attnkit::cpu::linear
