// An array as kernels address it: one run of elements for each (sequence, row, head).
#pragma once

#include <cstdint>

#include "core/attention/problem.h"
#include "cuda/schedule/tiling.h"

namespace attnkit::gpu {

struct Rows {
  void* data = nullptr;
  std::int64_t batch_stride = 0, row_stride = 0, head_stride = 0;
  int columns = 1;

  /// `array` is [batch, seq, heads, ...]. A batch of one serves every packed sequence.
  static Rows of(const TensorView& array) {
    const auto stride = [&](int axis) { return array.shape[axis] == 1 ? 0 : array.strides[axis]; };
    return {array.data, stride(0), stride(1), array.strides[2],
            array.rank > 3 ? static_cast<int>(array.shape[3]) : 1};
  }

  static Rows of(const OptionalTensor& array) { return array ? of(*array) : Rows{}; }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t offset(const Sequence& sequence, Axis axis,
                                                        int row, int head) const {
    return sequence.index * batch_stride + (begin_of(sequence, axis) + row) * row_stride +
           head * head_stride;
  }

  /// Null for a row outside the sequence, and for an absent array.
  template <class T>
  [[nodiscard]] ATTNKIT_HOST_DEVICE T* at(const Sequence& sequence, Axis axis, int row,
                                          int head) const {
    if (data == nullptr || !Range{0, length_of(sequence, axis)}.contains(row)) return nullptr;
    return static_cast<T*>(data) + offset(sequence, axis, row, head);
  }
};

}  // namespace attnkit::gpu
