// The two products of attention, for one warp's 16 rows and one chunk.
#pragma once

#include "cuda/portable/general/chunk.cuh"
#include "cuda/ptx/tf32.cuh"

namespace attnkit::gpu::general {

using Scores = Accumulator<kTileRows>;

/// Calls `use` with the `kWidth` columns from `first` on. Registers cannot be indexed, so each
/// place has its own code.
template <int kWidth, int kColumns, class Use>
ATTNKIT_DEVICE void with_columns(Accumulator<kColumns>& tile, int first, Use use) {
#pragma unroll
  for (int place = 0; place < kColumns; place += kWidth) {
    if (place == first) use(tile.template columns<kWidth>(place));
  }
}

/// `mma` at the full precision of `Element`. Floats take three products of their parts, and a
/// fourth where it counts, since the softmax magnifies the error of a large score.
template <class Element, Terms kTerms = Terms::kUsual>
ATTNKIT_DEVICE void multiply_add(float* sums, const std::uint32_t* a, const std::uint32_t* b) {
  if constexpr (std::is_same_v<Element, float>) {
    // The tensor cores round sums towards zero, so a long sum is kept away from them.
    const Split<4> left(a);
    const Split<2> right(b);
    constexpr bool kAllOfB = kTerms == Terms::kAllOfRight,
                   kTransposed = kTerms == Terms::kTransposed;
    float terms[4] = {};
    mma<float>(terms, kAllOfB ? left.high : left.low, kAllOfB ? right.rest : right.low);
    if constexpr (!kTransposed) mma<float>(terms, left.low, right.high);
    mma<float>(terms, left.high, right.low);
    if constexpr (kTransposed) mma<float>(terms, left.low, right.high);
    mma<float>(terms, left.high, right.high);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += terms[i];
  } else {
    mma<Element>(sums, a, b);
  }
}

/// scores += kept · passingᵀ
template <Terms kTerms = Terms::kUsual, class Element>
ATTNKIT_DEVICE void add_scores(Scores& scores, Chunk<Element>& kept, Chunk<Element>& passing) {
  const int lane = lane_index();
  // Unrolled, the split operands of fp32 would outgrow the registers.
#pragma unroll(sizeof(Element) == 2 ? 4 : 1)
  for (int piece = 0; piece < Chunk<Element>::kPieces; piece += 2) {
    std::uint32_t a[4];
    ldmatrix(a, kept.piece(lane_row(), piece + lane / 16));
#pragma unroll
    for (int row = 0; row < kTileRows; row += 16) {
      std::uint32_t b[4];
      ldmatrix(b, passing.piece(row + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
      multiply_add<Element, kTerms>(&scores.at(0, row), a, b);
      multiply_add<Element, kTerms>(&scores.at(0, row + 8), a, b + 2);
    }
  }
}

/// A tile of weights as the left side of a product.
template <class Element>
class Weights {
 public:
  ATTNKIT_DEVICE explicit Weights(const Scores& weights) : weights_(narrow<Element>(weights)) {}

  ATTNKIT_DEVICE auto operator*(Chunk<Element>& values) const {
    const int lane = lane_index();
    Accumulator<Chunk<Element>::kColumns> sums{};
#pragma unroll
    for (int row = 0; row < kTileRows; row += 16) {
#pragma unroll
      for (int piece = 0; piece < Chunk<Element>::kPieces; piece += 2) {
        std::uint32_t b[4];
        ldmatrix<true>(b, values.piece(row + lane % 16, piece + lane / 16));
        multiply_add<Element>(&sums.at(0, 8 * piece), &weights_.pairs[row / 4], b);
        multiply_add<Element>(&sums.at(0, 8 * piece + 8), &weights_.pairs[row / 4], b + 2);
      }
    }
    return sums;
  }

 private:
  RegisterOperand<Element, kTileRows> weights_;
};

template <>
class Weights<float> {
 public:
  ATTNKIT_DEVICE explicit Weights(const Scores& weights) : weights_(weights) {}

  /// A lane has the weights of neighbouring keys, where the instruction expects keys four apart.
  /// The order of a sum's terms is free, so the lane reads the values of the keys that it has.
  ATTNKIT_DEVICE auto operator*(Chunk<float>& values) const {
    constexpr int kColumns = Chunk<float>::kColumns;
    const int lane = unhoisted_thread() % kWarpSize;
    const int own_key = 2 * (lane % kLanesPerRow), own_column = lane / kLanesPerRow;
    Accumulator<kColumns> sums{};
#pragma unroll 1
    for (int column = 0; column < kColumns; column += 8) {
      Accumulator<8> strip{};
#pragma unroll
      for (int row = 0; row < kTileRows; row += 8) {
        const float* own = &weights_.values[row / 2];
        const std::uint32_t a[4] = {__float_as_uint(own[0]), __float_as_uint(own[2]),
                                    __float_as_uint(own[1]), __float_as_uint(own[3])};
        const std::uint32_t b[2] = {values.word(row + own_key, column + own_column),
                                    values.word(row + own_key + 1, column + own_column)};
        multiply_add<float, Terms::kAllOfRight>(strip.values, a, b);
      }
      with_columns<8>(sums, column, [&](Accumulator<8>& place) { place = strip; });
    }
    return sums;
  }

 private:
  Scores weights_;
};

}  // namespace attnkit::gpu::general
