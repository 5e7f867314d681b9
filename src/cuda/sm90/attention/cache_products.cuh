// One warp's products with 16 keys of a cache tile. They go through registers, where fp8 is
// widened.
#pragma once

#include "cuda/decode/rows.cuh"
#include "cuda/sm90/tile/shared_tile.cuh"

namespace attnkit::gpu::sm90 {

inline constexpr int kKeysPerSlice = 16;

/// A cache's rows as they are stored, in 16-bit columns and whole panels.
template <class Stored, int kDim>
using CacheTile =
    SharedTile<std::uint16_t, kDecodeKeys, round_up(kDim* int{sizeof(Stored)} / 2, kPanelColumns)>;

template <class Element>
ATTNKIT_DEVICE void warp_multiply_add(Accumulator<8>& result, const std::uint32_t* a, uint2 b) {
  mma<Element>(result.values, a, &b.x);
}

/// Of every 16 columns, a lane's usual share is two pairs 8 apart. With fp8 it is four neighbours,
/// so the queries are read in that order and the output is put right at the end.
template <class Element, class Stored, int kDim>
class CacheProducts {
 public:
  using Tile = CacheTile<Stored, kDim>;
  using Scores = Accumulator<kKeysPerSlice>;

  template <bool kPlain>
  ATTNKIT_DEVICE CacheProducts(const DecodeRows<kPlain>& rows, const Rows& q) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Element* row = rows.template row_of<Element>(q, half);
      const int columns = row != nullptr ? q.columns : 0;
#pragma unroll
      for (int pair = 0; pair < kDim / 8; ++pair) {
        const int column =
            kFp8 ? pair / 2 * 16 + 2 * thread_column() + pair % 2 * 2 : pair * 8 + thread_column();
        const bool exists = (kFp8 ? pair / 2 * 16 : pair * 8) < columns;
        q_.pairs[2 * pair + half] =
            exists ? __ldg(reinterpret_cast<const std::uint32_t*>(row + column)) : 0;
      }
    }
  }

  ATTNKIT_DEVICE Scores scores(const Tile& k, int first_key) const {
    Scores result{};
    const auto add = [&](int keys, int depth, uint2 b) {
      warp_multiply_add<Element>(result.columns<8>(keys), &q_.pairs[depth / 4], b);
    };
#pragma unroll
    for (int depth = 0; depth < kDim; depth += kColumnsPerLoad) {
      const uint4 b = k.template load<false>(first_key, depth * sizeof(Stored) / 2);
      if constexpr (kFp8) {
        add(0, depth, widen_fp8<Element>(b.x));
        add(8, depth, widen_fp8<Element>(b.z));
        add(0, depth + 16, widen_fp8<Element>(b.y));
        add(8, depth + 16, widen_fp8<Element>(b.w));
      } else {
        add(0, depth, {b.x, b.y});
        add(8, depth, {b.z, b.w});
      }
    }
    return result;
  }

  ATTNKIT_DEVICE static void add_values(Accumulator<kDim>& out, const Scores& weights,
                                        const Tile& v, int first_key) {
    using Value = std::conditional_t<kFp8, __half, Element>;  // fp16 is the cheapest to make
    const auto a = narrow<Value>(weights);
    const auto add = [&](int column, uint2 b) {
      warp_multiply_add<Value>(out.template columns<8>(column), a.pairs, b);
    };
    const auto add_even_and_odd = [&](int column, std::uint32_t near, std::uint32_t far) {
      add(column, widen_fp8<Value>(__byte_perm(near, far, 0x6420)));
      add(column + 8, widen_fp8<Value>(__byte_perm(near, far, 0x7531)));
    };
#pragma unroll
    for (int column = 0; column < kDim; column += kColumnsPerLoad) {
      const uint4 b = v.template load<true>(first_key, column * sizeof(Stored) / 2);
      if constexpr (kFp8) {
        add_even_and_odd(column, b.x, b.y);
        add_even_and_odd(column + 16, b.z, b.w);
      } else {
        add(column, {b.x, b.y});
        add(column + 8, {b.z, b.w});
      }
    }
  }

  template <int kWidth>
  ATTNKIT_DEVICE static void put_in_order(Accumulator<kWidth>& out) {
    if constexpr (kFp8) {
      const int lane = lane_index() % kLanesPerRow, source = lane % 2 * 2 + lane / 2;
#pragma unroll
      for (int column = 0; column < kWidth; column += 16) {
        Accumulator<16> held = out.template columns<16>(column);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int half = i / 2, odd = i % 2;
          const float low = held.at(half, 8 * odd), high = held.at(half, 8 * odd + 1);
          const float a = __shfl_sync(kAllLanes, lane < 2 ? low : high, source, kLanesPerRow);
          const float b = __shfl_sync(kAllLanes, lane < 2 ? high : low, source ^ 2, kLanesPerRow);
          out.at(half, column + odd) = lane % 2 == 0 ? a : b;
          out.at(half, column + 8 + odd) = lane % 2 == 0 ? b : a;
        }
      }
    }
  }

 private:
  static constexpr bool kFp8 = sizeof(Stored) == 1;
  static constexpr int kColumnsPerLoad = 32 / sizeof(Stored);

  RegisterOperand<Element, kDim> q_;
};

}  // namespace attnkit::gpu::sm90
