// Floating-point arrays of any layout and dtype, for kernels off the fast path.
#pragma once

#include <cstdint>

#include "attnkit/tensor.h"
#include "core/elements.h"
#include "cuda/common/warp.cuh"

namespace attnkit::gpu {

/// Calls `visit(item)` for each item below `count`, spread over the grid.
template <class Visit>
ATTNKIT_DEVICE void for_each_item(std::int64_t count, Visit visit) {
  for (std::int64_t item = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < count;
       item += std::int64_t{gridDim.x} * blockDim.x) {
    visit(item);
  }
}

/// A TensorView with unit axes appended up to rank 4.
struct Strided {
  struct Index {
    std::int64_t at[TensorView::kMaxRank];
  };

  /// Eight lanes share a run of 64 elements, which spreads the cost of finding it.
  static constexpr int kLanesPerRun = 8, kRunLength = 64;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t shape[TensorView::kMaxRank] = {};
  std::int64_t strides[TensorView::kMaxRank] = {};

  static Strided of(const TensorView& array) {
    Strided result{array.data, array.dtype};
    for (int axis = 0; axis < TensorView::kMaxRank; ++axis) {
      result.shape[axis] = axis < array.rank ? array.shape[axis] : 1;
      result.strides[axis] = axis < array.rank ? array.strides[axis] : 0;
    }
    return result;
  }

  ATTNKIT_HOST_DEVICE std::int64_t rows() const { return shape[0] * shape[1] * shape[2]; }
  ATTNKIT_HOST_DEVICE std::int64_t runs_per_row() const { return ceil_div(shape[3], kRunLength); }
  ATTNKIT_HOST_DEVICE std::int64_t threads() const {
    return rows() * runs_per_row() * kLanesPerRun;
  }

  ATTNKIT_DEVICE Index index_of_row(std::int64_t row) const {
    const std::int64_t plane = row / shape[2];
    return {plane / shape[1], plane % shape[1], row % shape[2], 0};
  }

  ATTNKIT_DEVICE std::int64_t offset(const Index& index) const {
    return index.at[0] * strides[0] + index.at[1] * strides[1] + index.at[2] * strides[2] +
           index.at[3] * strides[3];
  }

  ATTNKIT_DEVICE float read(std::int64_t at) const { return read_real<float>(data, dtype, at); }
  ATTNKIT_DEVICE void write(std::int64_t at, float value) const {
    write_real(data, dtype, at, value);
  }
};

/// Calls `visit(index)` for each element of `array`, spread over the grid.
template <class Visit>
ATTNKIT_DEVICE void for_each_element(const Strided& array, Visit visit) {
  for_each_item(array.threads(), [&](std::int64_t thread) {
    const std::int64_t run = thread / Strided::kLanesPerRun;
    Strided::Index index = array.index_of_row(run / array.runs_per_row());
    const std::int64_t first = run % array.runs_per_row() * Strided::kRunLength;
    const std::int64_t end = min_of(first + Strided::kRunLength, array.shape[3]);
    for (index.at[3] = first + thread % Strided::kLanesPerRun; index.at[3] < end;
         index.at[3] += Strided::kLanesPerRun) {
      visit(index);
    }
  });
}

}  // namespace attnkit::gpu
