// Floating-point arrays of any layout and dtype, for kernels off the fast path.
#pragma once

#include <cstdint>

#include "attnkit/tensor.h"
#include "core/elements.h"
#include "cuda/ops/arrays.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

/// Calls `visit(item)` for each item below `count`, spread over the grid.
template <class Visit>
ATTNKIT_DEVICE void for_each_item(std::int64_t count, Visit visit) {
  for (std::int64_t item = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < count;
       item += std::int64_t{gridDim.x} * blockDim.x) {
    visit(item);
  }
}

/// Eight neighbouring elements of a row.
struct Run {
  static constexpr int kLength = 8;

  float values[kLength] = {};

  /// These two need an address aligned to 16 bytes.
  template <class Element>
  ATTNKIT_DEVICE static Run load(const Element* from) {
    const auto stored = *reinterpret_cast<const Stored<Element>*>(from);
    Run run;
#pragma unroll
    for (int i = 0; i < kLength; ++i) run.values[i] = static_cast<float>(stored.values[i]);
    return run;
  }

  template <class Element>
  ATTNKIT_DEVICE void store(Element* to) const {
    Stored<Element> stored;
#pragma unroll
    for (int i = 0; i < kLength; ++i) stored.values[i] = static_cast<Element>(values[i]);
    *reinterpret_cast<Stored<Element>*>(to) = stored;
  }

  ATTNKIT_DEVICE Run operator*(float factor) const {
    Run run;
#pragma unroll
    for (int i = 0; i < kLength; ++i) run.values[i] = values[i] * factor;
    return run;
  }

 private:
  template <class Element>
  struct alignas(16) Stored {
    Element values[kLength];
  };
};

/// A TensorView with unit axes appended up to rank 4.
struct Strided {
  struct Index {
    std::int64_t at[TensorView::kMaxRank];
  };

  /// Eight lanes share a piece of 64 elements, which spreads the cost of finding it.
  static constexpr int kLanesPerPiece = 8, kPieceLength = 64;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t shape[TensorView::kMaxRank] = {};
  std::int64_t strides[TensorView::kMaxRank] = {};
  bool whole_runs = false;  ///< every run is complete, contiguous and aligned

  static Strided of(const TensorView& array) {
    Strided result{array.data, array.dtype};
    for (int axis = 0; axis < TensorView::kMaxRank; ++axis) {
      result.shape[axis] = axis < array.rank ? array.shape[axis] : 1;
      result.strides[axis] = axis < array.rank ? array.strides[axis] : 0;
    }
    result.whole_runs = result.shape[3] % Run::kLength == 0 && has_aligned_rows(array);
    return result;
  }

  ATTNKIT_HOST_DEVICE std::int64_t rows() const { return shape[0] * shape[1] * shape[2]; }
  ATTNKIT_HOST_DEVICE std::int64_t pieces_per_row() const {
    return ceil_div(shape[3], kPieceLength);
  }
  ATTNKIT_HOST_DEVICE std::int64_t threads() const {
    return rows() * pieces_per_row() * kLanesPerPiece;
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

  /// `first` is at a multiple of the run length. What lies past the row's end reads as 0.
  ATTNKIT_DEVICE Run read_run(const Index& first, std::int64_t shift = 0) const {
    const std::int64_t at = offset(first) + shift;
    Run run;
    if (with_vector_type([&](auto* typed) { run = Run::load(typed + at); })) return run;
#pragma unroll
    for (int i = 0; i < Run::kLength; ++i) {
      if (first.at[3] + i < shape[3]) run.values[i] = read(at + i * strides[3]);
    }
    return run;
  }

  ATTNKIT_DEVICE void write_run(const Index& first, const Run& run) const {
    const std::int64_t at = offset(first);
    if (with_vector_type([&](auto* typed) { run.store(typed + at); })) return;
#pragma unroll
    for (int i = 0; i < Run::kLength; ++i) {
      if (first.at[3] + i < shape[3]) write(at + i * strides[3], run.values[i]);
    }
  }

 private:
  /// Calls `use` with the typed data if runs can move as vectors, and says whether it did.
  template <class Use>
  ATTNKIT_DEVICE bool with_vector_type(Use use) const {
    if (whole_runs && dtype == DType::kBFloat16)
      return use(static_cast<__nv_bfloat16*>(data)), true;
    if (whole_runs && dtype == DType::kFloat16) return use(static_cast<__half*>(data)), true;
    if (whole_runs && dtype == DType::kFloat32) return use(static_cast<float*>(data)), true;
    return false;
  }
};

/// Calls `visit(index)` for each element of `array`, spread over the grid.
template <class Visit>
ATTNKIT_DEVICE void for_each_element(const Strided& array, Visit visit) {
  for_each_item(array.threads(), [&](std::int64_t thread) {
    const std::int64_t piece = thread / Strided::kLanesPerPiece;
    Strided::Index index = array.index_of_row(piece / array.pieces_per_row());
    const std::int64_t first = piece % array.pieces_per_row() * Strided::kPieceLength;
    const std::int64_t end = min_of(first + Strided::kPieceLength, array.shape[3]);
    for (index.at[3] = first + thread % Strided::kLanesPerPiece; index.at[3] < end;
         index.at[3] += Strided::kLanesPerPiece) {
      visit(index);
    }
  });
}

}  // namespace attnkit::gpu
