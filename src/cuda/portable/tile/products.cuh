// A warp's matrix products, 16 terms of each sum at a time, in 16 bits or in fp32.
#pragma once

#include "cuda/ptx/instructions.cuh"
#include "cuda/ptx/tf32.cuh"

namespace attnkit::gpu::portable {

template <class Element>
inline constexpr bool kIsFloat = std::is_same_v<Element, float>;

/// A lane's part of 16 rows by 16 terms, and of 16 terms by 8 columns. Floats fill two
/// instructions, of 8 terms each.
template <class Element>
struct LeftBlock {
  std::uint32_t words[2 * sizeof(Element)];
};

template <class Element>
struct RightBlock {
  std::uint32_t words[sizeof(Element)];
};

/// A warp's rows of a result.
template <int kRows, int kColumns>
struct Sums {
  static constexpr int kParts = kRows / kRowsPerWarp;

  Accumulator<kColumns> parts[kParts];

  /// Calls `visit(part, index)` for each 16 rows.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_part(Visit visit) {
#pragma unroll
    for (int index = 0; index < kParts; ++index) visit(parts[index], index);
  }
};

/// The left side of a product, in registers.
template <class Element, int kRows, int kColumns>
struct RegisterTile {
  LeftBlock<Element> blocks[kRows / 16][kColumns / 16];

  ATTNKIT_DEVICE LeftBlock<Element> left(int row, int column) const {
    return blocks[row / 16][column / 16];
  }
};

/// A lane has floats of neighbouring columns, where the instruction expects them four apart. The
/// order of a sum's terms is free, so `read_columns` takes the right side's rows in that order too.
template <class Element, int kRows, int kColumns>
ATTNKIT_DEVICE auto as_left_side(Sums<kRows, kColumns>& sums) {
  RegisterTile<Element, kRows, kColumns> tile;
  sums.for_each_part([&](Accumulator<kColumns>& part, int index) {
    if constexpr (kIsFloat<Element>) {
      part.for_each([&](float value, int half, int column) {
        tile.blocks[index][column / 16].words[column % 16 / 8 * 4 + column % 2 * 2 + half] =
            __float_as_uint(value);
      });
    } else {
      memcpy(tile.blocks[index], narrow<Element>(part).pairs, sizeof(tile.blocks[index]));
    }
  });
  return tile;
}

/// Floats take three products of their parts. All of the right side takes a fourth.
template <Terms kTerms = Terms::kUsual, class Element>
ATTNKIT_DEVICE void multiply_add(float* sums, const LeftBlock<Element>& left,
                                 const RightBlock<Element>& right) {
  if constexpr (kIsFloat<Element>) {
    // The tensor cores round towards zero: they get only a short sum, and its small terms first.
    const Split<8> a(left.words);
    const Split<4> b(right.words);
    float terms[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto add = [&](const std::uint32_t* of_a, const std::uint32_t* of_b) {
        mma<float>(terms, of_a + 4 * half, of_b + 2 * half);
      };
      if constexpr (kTerms == Terms::kAllOfRight) add(a.high, b.rest);
      if constexpr (kTerms != Terms::kTransposed) add(a.low, b.high);
      add(a.high, b.low);
      if constexpr (kTerms == Terms::kTransposed) add(a.low, b.high);
    }
    mma<float>(terms, a.high, b.high);
    mma<float>(terms, a.high + 4, b.high + 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += terms[i];
  } else {
    mma<Element>(sums, left.words, right.words);
  }
}

/// Adds terms `depth` to `depth + 15` to every sum. `read(blocks, column)` gives the right side
/// for `kWidth` columns.
template <class Element, int kWidth, Terms kTerms, int kRows, int kColumns, class Left, class Read>
ATTNKIT_DEVICE void add_terms(Sums<kRows, kColumns>& sums, const Left& left, int depth, Read read) {
  LeftBlock<Element> a[kRows / 16];
#pragma unroll
  for (int row = 0; row < kRows; row += 16) a[row / 16] = left.left(row, depth);
#pragma unroll
  for (int column = 0; column < kColumns; column += kWidth) {
    RightBlock<Element> b[kWidth / 8];
    read(b, column);
    sums.for_each_part([&](Accumulator<kColumns>& part, int index) {
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) {
        multiply_add<kTerms>(&part.at(0, column + 8 * i), a[index], b[i]);
      }
    });
  }
}

/// sums += left · rightᵀ
template <int kDepth, Terms kTerms = Terms::kUsual, int kRows, int kColumns, class Left,
          class Right>
ATTNKIT_DEVICE void add_product_with_rows(Sums<kRows, kColumns>& sums, const Left& left,
                                          const Right& right) {
  using Element = typename Right::Element;
  // Unrolled, the products of floats would outgrow the instruction cache.
#pragma unroll(kIsFloat <Element> ? 2 : kDepth / 16)
  for (int depth = 0; depth < kDepth; depth += 16) {
    add_terms<Element, 16, kTerms>(sums, left, depth,
                                   [&](auto& b, int row) { right.read_rows(b, row, depth); });
  }
}

/// sums += left · right. Of floats, the columns come out in the order that `GlobalRows` stores.
template <int kDepth, Terms kTerms = Terms::kUsual, int kRows, int kColumns, class Left,
          class Right>
ATTNKIT_DEVICE void add_product(Sums<kRows, kColumns>& sums, const Left& left, const Right& right) {
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
    add_terms<typename Right::Element, 32, kTerms>(
        sums, left, depth, [&](auto& b, int column) { right.read_columns(b, depth, column); });
  }
}

}  // namespace attnkit::gpu::portable
