// How the backward makes dq = dSᵀ · k. Each block has only its own keys' share of it, and adds that
// to fp32 sums in global memory. A last kernel rounds the sums.
#pragma once

#include "cuda/portable/tile/shared_tile.cuh"

namespace attnkit::gpu::portable {

/// Takes dS from the warps that made it, with keys as rows, and gives it out with queries as rows.
template <class Element, int kKeys, int kQueries>
class Transposer {
 public:
  /// The queries from some multiple of 16 on, as the left side of a product.
  struct View {
    const Transposer& all;
    int first;

    ATTNKIT_DEVICE LeftBlock<Element> left(int query, int key) const {
      return all.read(key, first + query);
    }
  };

  ATTNKIT_DEVICE View view(int first_query) const { return {*this, first_query}; }

  template <int kRows, int kColumns>
  ATTNKIT_DEVICE void write(const RegisterTile<Element, kRows, kColumns>& tile, int key,
                            int query) {
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        write(tile.left(row, column), blocks_[key / 16 + row / 16][query / 16 + column / 16]);
      }
    }
  }

 private:
  /// Quarters of 8 keys by 8 queries, those of the first keys first, and each key by key.
  using Block = std::uint32_t[4][16 * sizeof(Element)];

  /// Where a key's floats start in a quarter. Both writers and readers then use all the banks.
  ATTNKIT_DEVICE static int float_row(unsigned key) { return (key % 2 * 48) ^ (key / 2 * 8); }

  ATTNKIT_DEVICE static void write(const LeftBlock<Element>& from, Block& to) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int lower = quarter / 2, right = quarter % 2;
      if constexpr (kIsFloat<Element>) {
        const std::uint32_t* words = &from.words[4 * right + lower];
        *reinterpret_cast<uint2*>(&to[quarter][float_row(thread_row()) + thread_column()]) = {
            words[0], words[2]};
      } else {
        to[quarter][lane_index()] = from.words[2 * right + lower];
      }
    }
  }

  ATTNKIT_DEVICE LeftBlock<Element> read(unsigned key, unsigned query) const {
    const Block& from = blocks_[key / 16][query / 16];
    LeftBlock<Element> block;
    if constexpr (kIsFloat<Element>) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        block.words[i] =
            from[i / 4 * 2 + i % 2][float_row(thread_column() + i / 2 % 2) + thread_row()];
      }
    } else {
      ldmatrix<true>(block.words, reinterpret_cast<const uint4*>(from)[lane_index()]);
    }
    return block;
  }

  alignas(kPanelRowBytes) Block blocks_[kKeys / 16][kQueries / 16];
};

/// The sums of some queries, in the order of a warp's registers, so that every access coalesces.
template <int kDim>
class QuerySums {
 public:
  /// For the queries of the statistics table's tile `index` and those after it.
  ATTNKIT_DEVICE QuerySums(float* all, std::int64_t index)
      : own_(all + index * kQueriesPerSlot * kDim + lane_index()) {}

  template <int kRows, int kColumns>
  ATTNKIT_DEVICE void add(Sums<kRows, kColumns>& share, int query, int column) const {
    share.for_each_part([&](const Accumulator<kColumns>& part, int index) {
      float* sums = at(query, column) + index * kRowsPerWarp * kDim;
#pragma unroll
      for (int i = 0; i < part.kSize; ++i) {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sums + i * kWarpSize),
                     "f"(part.values[i]));
      }
    });
  }

  template <int kColumns>
  ATTNKIT_DEVICE Accumulator<kColumns> read(int query, int column) const {
    Accumulator<kColumns> sums;
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) sums.values[i] = __ldcs(at(query, column) + i * kWarpSize);
    return sums;
  }

 private:
  ATTNKIT_DEVICE float* at(std::int64_t query, int column) const {
    return own_ + query * kDim + column * kRowsPerWarp;
  }

  float* own_;
};

/// A warp calls `add()` once `turn` others have. With a negative turn it has nothing to add.
template <class Add>
ATTNKIT_DEVICE void in_turn(int* counter, int turn, Add add) {
  if (turn < 0) return;
  while (load_acquire(counter) < turn) {
  }
  add();
  __syncwarp();
  if (lane_index() == 0)
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

/// A warp for each 16 x 64 sums.
template <int kDim>
inline constexpr int kRoundingThreads = kQueriesPerSlot / 16 * kDim / 64 * kWarpSize;

/// A block for each tile of the statistics table.
template <class Element, int kDim>
__global__ void __launch_bounds__(kRoundingThreads<kDim>)
    round_query_sums(float* sums, TileSlots slots, SequenceTable sequences,
                     const __grid_constant__ Rows dq, float scale) {
  const int index = gridDim.x - 1 - blockIdx.x;  // the last sums are still in L2
  const auto [sequence, first] = slots.find(sequences, index % slots.count);
  const int warp = threadIdx.x / kWarpSize;
  const int row = warp / (kDim / 64) * 16, column = warp % (kDim / 64) * 64;
  if (first + row >= sequence.q_len || column >= dq.columns) return;

  auto part = QuerySums<kDim>(sums, index).template read<64>(row, column);
  part *= PerRow{scale, scale};
  GlobalRows<Element>(dq, sequence, Axis::kQueries, index / slots.count)
      .write(part, first + row, column);
}

}  // namespace attnkit::gpu::portable
