// Arrays that own their memory, for tests on the CPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include "attnkit/tensor.h"
#include "core/elements.h"

namespace attnkit::testing {

using Shape = std::vector<std::int64_t>;

enum class Layout : std::uint8_t {
  kRowMajor,
  kScattered  ///< column-major with gaps, the last axis running backwards
};

/// Floating-point arrays start as NaN, so that an element nobody writes fails any comparison.
class Array {
 public:
  Array(const Shape& shape, DType dtype, Layout layout = Layout::kRowMajor) {
    view_.dtype = dtype;
    view_.rank = static_cast<int>(shape.size());
    std::int64_t stride = layout == Layout::kRowMajor ? 1 : 2;
    for (int step = 0; step < view_.rank; ++step) {
      const int axis = layout == Layout::kRowMajor ? view_.rank - 1 - step : step;
      view_.shape[axis] = shape[axis];
      view_.strides[axis] = stride;
      stride *= shape[axis];
    }
    memory_ = std::make_shared<std::vector<std::uint8_t>>(stride * size_of(dtype), 0xFF);
    std::int64_t first = 0;
    if (layout == Layout::kScattered && stride > 0) {
      first = (shape.back() - 1) * view_.strides[view_.rank - 1];
      view_.strides[view_.rank - 1] *= -1;
    }
    view_.data = memory_->data() + first * size_of(dtype);
  }

  /// Element n, in row-major order, becomes `value_of(n)`.
  template <class ValueOf>
  Array& fill(ValueOf value_of) {
    for (std::int64_t n = 0; n < view_.elements(); ++n) set(n, value_of(n));
    return *this;
  }

  Array& randomise(std::mt19937& random) {
    std::normal_distribution<double> normal;
    return fill([&](std::int64_t) { return normal(random); });
  }

  template <class Value>
  void set(std::int64_t n, Value value) {
    if (view_.dtype == DType::kBool) {
      static_cast<std::uint8_t*>(view_.data)[offset_of(n)] = static_cast<std::uint8_t>(value);
    } else if (view_.dtype == DType::kInt32) {
      static_cast<std::int32_t*>(view_.data)[offset_of(n)] = static_cast<std::int32_t>(value);
    } else if (view_.dtype == DType::kInt64) {
      static_cast<std::int64_t*>(view_.data)[offset_of(n)] = static_cast<std::int64_t>(value);
    } else {
      write_real(view_.data, view_.dtype, offset_of(n), static_cast<double>(value));
    }
  }

  /// In row-major order.
  [[nodiscard]] std::vector<double> values() const {
    std::vector<double> all(view_.elements());
    for (std::int64_t n = 0; n < view_.elements(); ++n) {
      all[n] = read_real<double>(view_.data, view_.dtype, offset_of(n));
    }
    return all;
  }

  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  [[nodiscard]] std::int64_t offset_of(std::int64_t n) const {
    std::int64_t offset = 0;
    for (int axis = view_.rank - 1; axis >= 0; --axis) {
      offset += n % view_.shape[axis] * view_.strides[axis];
      n /= view_.shape[axis];
    }
    return offset;
  }

  std::shared_ptr<std::vector<std::uint8_t>> memory_;
  TensorView view_;
};

/// The largest difference, relative to 1 or to the largest finite expected value if that is more.
/// A NaN or infinity on one side only makes it infinite.
inline double error_of(const std::vector<double>& actual, const std::vector<double>& expected) {
  double worst = 0, size = 1;
  for (std::size_t n = 0; n < expected.size(); ++n) {
    if (std::isfinite(expected[n])) size = std::max(size, std::abs(expected[n]));
    if (actual[n] == expected[n] || (std::isnan(actual[n]) && std::isnan(expected[n]))) continue;
    const double difference = std::abs(actual[n] - expected[n]);
    worst = std::isnan(difference) ? INFINITY : std::max(worst, difference);
  }
  return worst / size;
}

/// What `error_of` may give for results stored as `dtype`.
inline double tolerance_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return 1e-2;
    case DType::kFloat16:
      return 1.5e-3;
    case DType::kFloat32:
      return 5e-6;
    default:
      return 2e-14;
  }
}

}  // namespace attnkit::testing
