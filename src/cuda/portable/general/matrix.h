// The arrays of the general kernels, whose dtypes, widths and strides are run-time values.
#pragma once

#include <cstdint>

#include "attnkit/tensor.h"
#include "cuda/ops/arrays.h"
#include "cuda/schedule/tiling.h"

namespace attnkit::gpu::general {

/// Names a row of a [batch, seq, heads, dim] array. The default names none.
struct Place {
  int batch = -1, row = 0, head = 0;

  ATTNKIT_HOST_DEVICE static Place of(const Sequence& sequence, Axis axis, int row, int head) {
    if (row >= length_of(sequence, axis)) return {};
    return {sequence.index, begin_of(sequence, axis) + row, head};
  }
};

struct Matrix {
  char* data = nullptr;
  std::int64_t batch_bytes = 0, row_bytes = 0, head_bytes = 0, column_bytes = 0;
  int columns = 0;
  DType dtype = DType::kFloat32;
  bool aligned = false;  ///< rows are contiguous and start on 16-byte boundaries

  /// An axis of extent 1 serves any index, so one batch entry serves every packed sequence.
  static Matrix of(const TensorView& array) {
    const auto bytes = [&](int axis) {
      return array.shape[axis] == 1 ? 0 : array.strides[axis] * size_of(array.dtype);
    };
    return {.data = static_cast<char*>(array.data),
            .batch_bytes = bytes(0),
            .row_bytes = bytes(1),
            .head_bytes = bytes(2),
            .column_bytes = bytes(3),
            .columns = static_cast<int>(array.shape[3]),
            .dtype = array.dtype,
            .aligned = has_aligned_rows(array)};
  }

  /// Null for no place.
  [[nodiscard]] ATTNKIT_HOST_DEVICE char* row(Place place) const {
    if (place.batch < 0) return nullptr;
    return data + place.batch * batch_bytes + place.row * row_bytes + place.head * head_bytes;
  }
};

/// What a block multiplies at each step. The scores come from kept[0] · passing[0]ᵀ, the second
/// product is there if it has columns, and weights made from both multiply passing[kValues].
struct Operands {
  static constexpr int kValues = 2;

  Matrix kept[2], passing[3];
};

}  // namespace attnkit::gpu::general
