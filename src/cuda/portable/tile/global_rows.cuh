// The rows of one sequence and head in global memory, to and from a warp's registers.
#pragma once

#include "cuda/portable/attention/kernels.h"
#include "cuda/portable/tile/products.cuh"

namespace attnkit::gpu::portable {

struct SkipsNoRow {
  ATTNKIT_DEVICE bool operator()(int /*row*/) const { return false; }
};

/// What lies outside them reads as zeros, and is not written.
template <class Element>
class GlobalRows {
 public:
  ATTNKIT_DEVICE GlobalRows(const Rows& array, const Sequence& sequence, Axis axis, int head)
      : array_(array),
        first_(opaque(static_cast<Element*>(array.data) + array.offset(sequence, axis, 0, head))),
        length_(length_of(sequence, axis)) {}

  ATTNKIT_DEVICE std::int64_t stride() const { return array_.row_stride; }
  ATTNKIT_DEVICE Element* at(unsigned row, unsigned column) const {
    return opaque(first_ + std::uint64_t{row} * stride() + column);
  }
  ATTNKIT_DEVICE bool has(int row, int column) const {
    return (row < length_) & (column < array_.columns);
  }

  /// A row for which `skips(row)` reads as zeros too.
  template <int kRows, int kColumns, class Skips>
  ATTNKIT_DEVICE void read(RegisterTile<Element, kRows, kColumns>& tile, int first_row,
                           int first_column, Skips skips) const {
    static_assert(!kIsFloat<Element>);
#pragma unroll
    for (int down = 0; down < kRows; down += 8) {
      const int row = first_row + thread_row() + down, column = first_column + thread_column();
      const auto* pairs = reinterpret_cast<const std::uint32_t*>(at(row, column));
      const bool skipped = skips(row);
#pragma unroll
      for (int right = 0; right < kColumns; right += 8) {
        tile.blocks[down / 16][right / 16].words[down / 8 % 2 + right / 8 % 2 * 2] =
            has(row, column + right) && !skipped ? __ldg(pairs + right / 2) : 0;
      }
    }
  }

  /// Writes 16 rows of a result of `add_product`. A lane takes 8 neighbours of every 32 columns.
  template <int kColumns>
  ATTNKIT_DEVICE void write(Accumulator<kColumns>& result, int first_row, int first_column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + thread_row() + 8 * half;
      const int column = first_column + 4 * thread_column();
      Element* own = at(row, column);
      const auto put = [&](int right, const std::uint32_t(&words)[4]) {
        if (!has(row, column + right)) return;
        __stwb(reinterpret_cast<uint4*>(own + right), {words[0], words[1], words[2], words[3]});
      };
#pragma unroll
      for (int right = 0; right < kColumns; right += 32) {
        std::uint32_t words[2][4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = &result.at(half, right + 8 * i);
          if constexpr (kIsFloat<Element>) {
            words[0][i] = __float_as_uint(pair[0]), words[1][i] = __float_as_uint(pair[1]);
          } else {
            words[0][i] = pack<Element>(pair[0], pair[1]);
          }
        }
        if constexpr (!kIsFloat<Element>) transpose_in_row(words[0]);
        put(right, words[0]);
        if constexpr (kIsFloat<Element>) put(right + 4, words[1]);
      }
    }
  }

 private:
  const Rows& array_;
  Element* first_;
  int length_;
};

}  // namespace attnkit::gpu::portable
