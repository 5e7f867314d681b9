// Addressing, filling and copying the caller's arrays, and owning temporary ones.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "attnkit/context.h"
#include "core/elements.h"
#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace attnkit::cpu {

using Index = std::array<std::int64_t, TensorView::kMaxRank>;

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float> ? DType::kFloat32 : DType::kFloat64;

/// An axis of extent 1 broadcasts.
inline std::int64_t offset_of(const TensorView& array, const Index& index) {
  std::int64_t offset = 0;
  for (int axis = 0; axis < array.rank; ++axis) {
    if (array.shape[axis] != 1) offset += index[axis] * array.strides[axis];
  }
  return offset;
}

inline std::byte* address_of(const TensorView& array, const Index& index) {
  return static_cast<std::byte*>(array.data) + offset_of(array, index) * size_of(array.dtype);
}

template <class T>
T read_at(const TensorView& array, const Index& index) {
  return read_real<T>(array.data, array.dtype, offset_of(array, index));
}

template <class T>
void write_at(const TensorView& array, const Index& index, T value) {
  write_real(array.data, array.dtype, offset_of(array, index), value);
}

/// The first `length` elements along the last axis of a 4-D array, from each `index_of(row)` on.
template <class IndexOf>
ArrayRows rows_at(const TensorView& array, int count, std::int64_t length, IndexOf index_of) {
  ArrayRows rows;
  rows.dtype = array.dtype;
  rows.count = count;
  rows.length = static_cast<int>(length);
  rows.step = array.shape[3] == 1 ? 0 : array.strides[3];
  for (int row = 0; row < count; ++row) rows.starts[row] = address_of(array, index_of(row));
  return rows;
}

/// How many rows the first three axes hold.
inline std::int64_t row_count(const TensorView& array) {
  return array.shape[0] * array.shape[1] * array.shape[2];
}

/// The start of the nth of those rows.
inline Index row_index(const TensorView& array, std::int64_t n) {
  return {n / array.shape[2] / array.shape[1], n / array.shape[2] % array.shape[1],
          n % array.shape[2], 0};
}

/// The part of `array` from `begin` to `end` along `axis`.
TensorView slice(TensorView array, int axis, std::int64_t begin, std::int64_t end);

/// For an array of rank 3 or 4.
void fill(const TensorView& array, double value, const Context& context);

/// Converts between 4-D arrays of one shape.
void copy(const TensorView& from, const TensorView& to, const Context& context);

/// A contiguous, uninitialised array with the shape of another.
class TemporaryArray {
 public:
  TemporaryArray(const TensorView& like, DType dtype);

  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  Buffer<std::byte> memory_;
  TensorView view_;
};

}  // namespace attnkit::cpu
