// Register tiles in the tensor cores' layout.
//
// A warp holds 16 rows. A thread holds two of them, lane / 4 and the one 8 below, and in each
// group of 8 columns the pair that starts at 2 * (lane % 4).
#pragma once

#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

inline constexpr int kRowsPerWarp = 16;
inline constexpr int kLanesPerRow = 4;

ATTNKIT_DEVICE int thread_row() { return lane_index() / kLanesPerRow; }
ATTNKIT_DEVICE int thread_column() { return 2 * (lane_index() % kLanesPerRow); }

/// Of one value for each column, that of `thread_column() + column`. Two columns share a read.
ATTNKIT_DEVICE float value_of_column(const float* values, int column) {
  const float2 pair = reinterpret_cast<const float2*>(values + thread_column())[column / 2];
  return column % 2 == 0 ? pair.x : pair.y;
}

/// One value for each of a thread's two rows.
struct PerRow {
  float of[2];
};

template <int kColumnCount>
struct Accumulator {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kSize = kColumns / 2;

  float values[kSize];

  /// Calls `visit(value, half, column)`. The value lies in row `thread_row() + 8 * half` and
  /// column `thread_column() + column`; both arguments are constants once unrolled.
  template <class Visit>
  ATTNKIT_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) visit(values[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  ATTNKIT_DEVICE float& at(int half, int column) {
    return values[column / 8 * 4 + 2 * half + column % 2];
  }

  template <int kWidth>
  ATTNKIT_DEVICE Accumulator<kWidth>& columns(int first) {
    return reinterpret_cast<Accumulator<kWidth>&>(values[first / 2]);
  }

  ATTNKIT_DEVICE void operator*=(PerRow factor) {
    for_each([&](float& value, int half, int) { value *= factor.of[half]; });
  }

  ATTNKIT_DEVICE void operator*=(const Accumulator& factors) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] *= factors.values[i];
  }
};

/// A warp's accumulator in memory, in the order of its registers. That needs no swizzle and
/// coalesces.
template <int kColumns>
struct RegisterImage {
  float4 quads[kColumns / 8][kWarpSize];

  /// Some columns, from `first` on.
  template <int kCount>
  ATTNKIT_DEVICE void write(const Accumulator<kCount>& part, int first = 0) {
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) {
      const float* values = &part.values[4 * i];
      quads[first / 8 + i][lane_index()] = {values[0], values[1], values[2], values[3]};
    }
  }

  /// `kStreams` is for global memory that is not read again.
  template <bool kStreams = false>
  ATTNKIT_DEVICE Accumulator<kColumns> read() const {
    Accumulator<kColumns> tile;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const float4 quad = kStreams ? __ldcs(&quads[i][lane_index()]) : quads[i][lane_index()];
      float* values = &tile.values[4 * i];
      values[0] = quad.x, values[1] = quad.y, values[2] = quad.z, values[3] = quad.w;
    }
    return tile;
  }
};

/// A 16-bit tile, ready to be the left side of a product.
template <class Element, int kColumns>
struct RegisterOperand {
  std::uint32_t pairs[kColumns / 4];

  template <int kWidth>
  ATTNKIT_DEVICE RegisterOperand<Element, kWidth>& columns(int first) {
    return reinterpret_cast<RegisterOperand<Element, kWidth>&>(pairs[first / 4]);
  }
};

template <class Element, int kColumns>
ATTNKIT_DEVICE RegisterOperand<Element, kColumns> narrow(const Accumulator<kColumns>& tile) {
  RegisterOperand<Element, kColumns> operand;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    operand.pairs[i] = pack<Element>(tile.values[2 * i], tile.values[2 * i + 1]);
  }
  return operand;
}

template <class Element, int kColumns>
ATTNKIT_DEVICE Accumulator<kColumns> widen(const RegisterOperand<Element, kColumns>& operand) {
  Accumulator<kColumns> tile;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    const float2 pair = unpack<Element>(operand.pairs[i]);
    tile.values[2 * i] = pair.x, tile.values[2 * i + 1] = pair.y;
  }
  return tile;
}

/// Transposes the 4 x 4 words that the lanes of one row hold.
ATTNKIT_DEVICE void transpose_in_row(std::uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const auto other = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low | bit], bit);
      words[low] = upper ? other : words[low];
      words[low | bit] = upper ? words[low | bit] : other;
    }
  }
}

/// Writes a warp's rows to global memory, 16 bytes a lane. `row_at(half)` gives the address of
/// each of the thread's rows, or null to skip it. Only the first `columns`, a multiple of 8, exist.
template <class Element, int kColumns, class RowAt>
ATTNKIT_DEVICE void store_rows(const RegisterOperand<Element, kColumns>& tile, RowAt row_at,
                               int columns = kColumns) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Element* row = row_at(half);
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      const std::uint32_t* pairs = &tile.pairs[column / 4 + half];
      std::uint32_t words[4] = {pairs[0], pairs[2], pairs[4], pairs[6]};
      transpose_in_row(words);
      if (row != nullptr && column + 4 * thread_column() < columns) {
        __stwb(reinterpret_cast<uint4*>(row + column + 4 * thread_column()),
               make_uint4(words[0], words[1], words[2], words[3]));
      }
    }
  }
}

}  // namespace attnkit::gpu
