// All of a scan's arithmetic is on blocks of 16 x 16, and its only product is a · bᵀ. A result is
// then laid out like either operand, and goes into the next product without leaving its registers.
#pragma once

#include "cuda/linear/units.cuh"
#include "cuda/portable/linear/tuning.h"
#include "cuda/portable/tile/products.cuh"

namespace attnkit::gpu::portable {

using Square = Accumulator<kChunk>;

/// Element by element, and with `operator*` and `operator+` too.
template <class Combine>
ATTNKIT_DEVICE Square zip(Square a, const Square& b, Combine combine) {
#pragma unroll
  for (int i = 0; i < Square::kSize; ++i) a.values[i] = combine(a.values[i], b.values[i]);
  return a;
}

ATTNKIT_DEVICE Square operator*(const Square& a, const Square& b) {
  return zip(a, b, [](float x, float y) { return x * y; });
}
ATTNKIT_DEVICE Square operator+(const Square& a, const Square& b) {
  return zip(a, b, [](float x, float y) { return x + y; });
}
ATTNKIT_DEVICE Square operator-(const Square& a, const Square& b) {
  return zip(a, b, [](float x, float y) { return x - y; });
}

/// `element(half, column)` is for the places that `Accumulator::for_each` names.
template <class Element>
ATTNKIT_DEVICE Square square_of(Element element) {
  Square square;
  square.for_each([&](float& value, int half, int column) { value = element(half, column); });
  return square;
}

ATTNKIT_DEVICE int row_in_square(int half) { return thread_row() + 8 * half; }
ATTNKIT_DEVICE int column_in_square(int column) { return thread_column() + column; }

/// Zeros where not `keeps(row, column)`.
template <class Keeps>
ATTNKIT_DEVICE Square only(Square square, Keeps keeps) {
  return square_of([&](int half, int column) {
    return keeps(row_in_square(half), column_in_square(column)) ? square.at(half, column) : 0.0F;
  });
}

template <class Takes>
ATTNKIT_DEVICE void add_where(Square& sums, Square terms, Takes takes) {
  sums.for_each([&](float& sum, int half, int column) {
    if (takes(row_in_square(half), column_in_square(column))) sum += terms.at(half, column);
  });
}

ATTNKIT_DEVICE Square along_rows(PerRow values) {
  return square_of([&](int half, int) { return values.of[half]; });
}

/// The transpose of that.
ATTNKIT_DEVICE Square down_columns(PerRow values) {
  Square square;
#pragma unroll
  for (int column : {0, 1, 8, 9}) {
    square.at(0, column) = square.at(1, column) =
        __shfl_sync(kAllLanes, values.of[column / 8], column_in_square(column % 8) * kLanesPerRow);
  }
  return square;
}

/// The same for 16 numbers in shared memory.
ATTNKIT_DEVICE Square down_columns(const float* values) {
  return square_of([&](int, int column) { return value_of_column(values, column); });
}

/// A thread's parts of the sums along its rows.
ATTNKIT_DEVICE void add_along_rows(PerRow& sums, Square a, Square b) {
  a.for_each([&](float value, int half, int column) {
    sums.of[half] = fmaf(value, b.at(half, column), sums.of[half]);
  });
}

ATTNKIT_DEVICE PerRow sum_along_rows(PerRow parts) {
  return {sum_over<kLanesPerRow>(parts.of[0]), sum_over<kLanesPerRow>(parts.of[1])};
}

/// Writes 16 sums. Each exchange halves what a lane has, which leaves it one.
ATTNKIT_DEVICE void sum_down_columns(float* to, Square square) {
  const auto fold = [](float low, float high, int lanes) {
    const bool is_high = (lane_index() & lanes) != 0;
    return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, lanes);
  };
  const auto of = [&](int column) { return square.at(0, column) + square.at(1, column); };
  float sum = fold(fold(of(0), of(1), 4), fold(of(8), of(9), 4), 8);
  sum += __shfl_xor_sync(kAllLanes, sum, 16);
  if (lane_index() < kChunk) to[column_in_square(thread_row() % 2 + thread_row() / 2 * 8)] = sum;
}

ATTNKIT_DEVICE PerRow diagonal_of(Square square) {
  const int row = thread_row();
  const auto of = [&](int half) {
    const float own = row % 2 == 0 ? square.at(half, 8 * half) : square.at(half, 8 * half + 1);
    return __shfl_sync(kAllLanes, own, row * kLanesPerRow + row / 2);
  };
  return {of(0), of(1)};
}

/// One number for each token of a chunk, in shared memory.
struct alignas(8) TokenFactors {
  float of[kChunk];

  ATTNKIT_DEVICE void operator=(PerRow rows) {
    if (thread_column() == 0) of[thread_row()] = rows.of[0], of[thread_row() + 8] = rows.of[1];
  }

  ATTNKIT_DEVICE PerRow rows() const { return {of[thread_row()], of[thread_row() + 8]}; }
  ATTNKIT_DEVICE Square columns() const { return down_columns(of); }
};

template <Precision kPrecision>
using StoredAs = std::conditional_t<kPrecision == Precision::kBFloat16, __nv_bfloat16, float>;

/// A square that is rounded to an operand.
template <Precision kPrecision>
struct Block : LeftBlock<StoredAs<kPrecision>> {
  static constexpr bool kIsExact = kPrecision == Precision::kFloat32;

  /// Of floats: see `as_left_side`.
  ATTNKIT_DEVICE static int word_of(int half, int column) {
    return column / 8 * 4 + column % 2 * 2 + half;
  }

  ATTNKIT_DEVICE static Block of(Square square) {
    if constexpr (kPrecision == Precision::kTf32) {
      // The tensor cores truncate. After this, that errs as rounding does, and a NaN stays one.
      constexpr float kMeanHalfUnit = 0.72F * 0x1p-11F;
      square.for_each([](float& value, int, int) { value *= 1.0F + kMeanHalfUnit; });
    }
    return unrounded(square);
  }

  /// With TF32, it then counts as truncated.
  ATTNKIT_DEVICE static Block unrounded(const Square& square) {
    Sums<kChunk, kChunk> sums{{square}};
    return {as_left_side<StoredAs<kPrecision>>(sums).left(0, 0)};
  }

  ATTNKIT_DEVICE Square values() const {
    return square_of([&](int half, int column) {
      if constexpr (kPrecision == Precision::kBFloat16) {
        const float2 pair = unpack<__nv_bfloat16>(this->words[column / 8 * 2 + half]);
        return column % 2 == 0 ? pair.x : pair.y;
      } else {
        return __uint_as_float(this->words[word_of(half, column)] & (kIsExact ? ~0U : 0xFFFFE000));
      }
    });
  }
};

/// sums += a · bᵀ
template <Precision kPrecision>
ATTNKIT_DEVICE void add_product(Square& sums, const Block<kPrecision>& a,
                                const Block<kPrecision>& b) {
  using Stored = StoredAs<kPrecision>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    RightBlock<Stored> right;
#pragma unroll
    for (int i = 0; i < sizeof(Stored); ++i) right.words[i] = b.words[2 * i + half];
    float* own = &sums.at(0, 8 * half);
    if constexpr (kPrecision == Precision::kTf32) {
      mma<float>(own, a.words, right.words);
      mma<float>(own, a.words + 4, right.words + 2);
    } else {
      multiply_add(own, a, right);
    }
  }
}

template <Precision kPrecision>
ATTNKIT_DEVICE Square product(const Block<kPrecision>& a, const Block<kPrecision>& b) {
  Square sums{};
  add_product(sums, a, b);
  return sums;
}

/// An operand with twice the digits, for sums whose terms cancel. fp32 needs no second part.
template <Precision kPrecision>
struct TwoParts {
  Block<kPrecision> high, low;

  ATTNKIT_DEVICE static TwoParts of(const Square& square) {
    const auto high = Block<kPrecision>::unrounded(square);
    return {high, Block<kPrecision>::unrounded(square - high.values())};
  }

  /// Calls `visit(part)` for those that count.
  template <class Visit>
  ATTNKIT_DEVICE void for_each(Visit visit) const {
    visit(high);
    if constexpr (!Block<kPrecision>::kIsExact) visit(low);
  }
};

}  // namespace attnkit::gpu::portable
