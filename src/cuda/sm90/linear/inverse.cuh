// X = (I - N)^-1 for a strictly lower triangular N of 64 x 64, by substitution. When a token
// repeats, X's rows cancel one another, and one 16-bit rounding would swamp the result, so each
// number is kept as the sum of two.
#pragma once

#include "cuda/linear/substitution.cuh"
#include "cuda/sm90/linear/chunk.cuh"

namespace attnkit::gpu::sm90 {

template <class Element>
struct Inverse {
  static constexpr int kBlock = kRowsPerWarp, kFinishers = 2;
  /// A warp's block on the diagonal, in fp32.
  using Scratch = float[kBlock][kBlock + 4];

  ChunkTile<Element> high, low;

  /// Nothing else writes above the diagonal.
  ATTNKIT_DEVICE void clear(const Seat& seat) {
    const RegisterOperand<Element, kChunkTokens> zeros{};
    high.store(seat.first_row(), zeros), low.store(seat.first_row(), zeros);
  }

  /// Stores N, with its blocks on the diagonal inverted. Each warp of a group calls this with its
  /// rows, which may hold anything from the diagonal on.
  ATTNKIT_DEVICE void start(Accumulator<kChunkTokens>& n, Scratch& scratch, const Seat& seat) {
    const int own = seat.first_row();
#pragma unroll
    for (int at = 0; at < kWarpsPerGroup; ++at) {
      Accumulator<kBlock>& block = n.columns<kBlock>(at * kBlock);
      if (at + 1 < kWarpsPerGroup && at < seat.warp) store(Parts::of(block), own, at * kBlock);
      if (at != seat.warp) continue;
      block.for_each([&](float value, int half, int column) {
        scratch[thread_row() + 8 * half][thread_column() + column] = value;
      });
    }
    __syncwarp();
    invert_diagonal(scratch, own);
  }

  /// Makes X of that, from blocks of 16 to 32 and on to 64. While others issue wgmma, each round of
  /// a warp's products waits long, so two spare warps do this.
  ATTNKIT_DEVICE void finish(bool is_second, const Seat& seat) {
    const int odd = is_second ? 3 * kBlock : kBlock, even = odd - kBlock;
    const Parts joint = times(times(diagonal(odd), odd, even), even, even);
    __syncwarp();
    store(joint, odd, even);

    // Each takes one row of the quarter that is left: X (lower right) · N · X (upper left).
    const int row = is_second ? 3 * kBlock : 2 * kBlock;
    const Parts own = diagonal(row), left = is_second ? joint : Parts{};
    Accumulator<kBlock> sums[2] = {};
#pragma unroll
    for (int at = 0; at < 2; ++at) {
      add_product(sums[at], own, row, at * kBlock);
      add_product(sums[at], left, 2 * kBlock, at * kBlock);
    }
    const Parts first = Parts::of(sums[0]), second = Parts::of(sums[1]);
    named_barrier_sync(seat.group, kFinishers * kWarpSize);
    sums[0] = sums[1] = {};
    add_product(sums[0], first, 0, 0);
    add_product(sums[0], second, kBlock, 0);
    add_product(sums[1], second, kBlock, kBlock);
    store(Parts::of(sums[0]), row, 0);
    store(Parts::of(sums[1]), row, kBlock);
  }

 private:
  struct Parts {
    RegisterOperand<Element, kBlock> high, low;

    ATTNKIT_DEVICE static Parts of(Accumulator<kBlock> block) {
      const auto high = narrow<Element>(block);
      Accumulator<kBlock> rounded = widen(high);
      block.for_each(
          [&](float& value, int half, int column) { value -= rounded.at(half, column); });
      return {high, narrow<Element>(block)};
    }
  };

  ATTNKIT_DEVICE void store(const Parts& block, int row, int column) {
    high.store(row, block.high, column);
    low.store(row, block.low, column);
  }

  ATTNKIT_DEVICE Parts diagonal(int first) const {
    return {high.template load_rows<kBlock>(first, first),
            low.template load_rows<kBlock>(first, first)};
  }

  ATTNKIT_DEVICE Parts times(const Parts& a, int row, int column) const {
    Accumulator<kBlock> product{};
    add_product(product, a, row, column);
    return Parts::of(product);
  }

  /// Two lanes solve each row, and write half of it each.
  ATTNKIT_DEVICE void invert_diagonal(const Scratch& n, int first) {
    const int row = lane_index() % kBlock;
    const bool is_right = lane_index() >= kBlock;
    float x[kBlock];
    linear::solve_row(x, n, row);
    std::uint32_t highs[4], lows[4];
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      const float a = is_right ? x[j + 8] : x[j], b = is_right ? x[j + 9] : x[j + 1];
      const float2 taken = unpack<Element>(highs[j / 2] = pack<Element>(a, b));
      lows[j / 2] = pack<Element>(a - taken.x, b - taken.y);
    }
    const int column = first + (is_right ? 8 : 0);
    high.chunk(first + row, column) = {highs[0], highs[1], highs[2], highs[3]};
    low.chunk(first + row, column) = {lows[0], lows[1], lows[2], lows[3]};
  }

  /// Adds `a` times the block at `row` and `column`.
  ATTNKIT_DEVICE void add_product(Accumulator<kBlock>& sum, const Parts& a, int row,
                                  int column) const {
    const auto add = [&](const RegisterOperand<Element, kBlock>& left, uint4 right) {
      const std::uint32_t words[] = {right.x, right.y, right.z, right.w};
      mma<Element>(sum.values, left.pairs, words);
      mma<Element>(sum.values + 4, left.pairs, words + 2);
    };
    const uint4 b_high = high.template load<true>(row, column),
                b_low = low.template load<true>(row, column);
    add(a.high, b_high);
    add(a.high, b_low);
    add(a.low, b_high);
  }
};

}  // namespace attnkit::gpu::sm90
