// How the fused backward makes dq. Each block has only a share of a query tile's gradient, so the
// consumers leave theirs in shared memory and TMA adds it to an fp32 sum in global
// memory. A last kernel rounds the sums.
#pragma once

#include "cuda/sm90/attention/persistent.cuh"
#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {

/// A tile of dq is two pieces of 64 x 64, one for each consumer.
template <int kQueries, int kDim>
struct QueryPiece {
  static_assert(kQueries * kDim == 2 * 64 * 64);

  ATTNKIT_DEVICE static int first_row(int group) { return kQueries > 64 ? 64 * group : 0; }
  ATTNKIT_DEVICE static int first_column(int group) { return kDim > 64 ? 64 * group : 0; }
};

/// Kept in the order of the consumers' registers, which needs no swizzle and coalesces.
struct QuerySumTile {
  static constexpr int kThreads = 2 * kThreadsPerGroup;
  static constexpr int kQuads = Accumulator<64>::kSize / 4;

  float4 quads[kQuads][kThreads];

  ATTNKIT_DEVICE void write(int thread, const Accumulator<64>& piece) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float* values = &piece.values[4 * i];
      quads[i][thread] = {values[0], values[1], values[2], values[3]};
    }
  }

  ATTNKIT_DEVICE Accumulator<64> read(int thread) const {
    Accumulator<64> piece;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 quad = __ldcs(&quads[i][thread]);
      float* values = &piece.values[4 * i];
      values[0] = quad.x, values[1] = quad.y, values[2] = quad.z, values[3] = quad.w;
    }
    return piece;
  }
};

/// Which sum a share belongs to, and how many shares go before it. A negative index ends the
/// adding, and a share with a negative turn, which is all zeros, is dropped.
struct alignas(8) QueryShare {
  int index;
  int turn;
};

template <int kStages>
struct QuerySumStages {
  QuerySumTile tiles[kStages];
  QueryShare shares[kStages];
  Ring<kStages> ring;

  ATTNKIT_DEVICE void init() { ring.init(QuerySumTile::kThreads / kWarpSize, 1); }

  /// Called by both consumers, once they have acquired the stage.
  ATTNKIT_DEVICE void hand_over(RingWriter<kStages>& writer, const Accumulator<64>& piece,
                                const QueryShare& share) {
    const int thread = threadIdx.x - kThreadsPerGroup;
    tiles[writer.stage()].write(thread, piece);
    if (thread == 0) shares[writer.stage()] = share;
    writer.publish();
  }

  ATTNKIT_DEVICE void close(RingWriter<kStages>& writer) {
    for (int i = 0; i < kStages; ++i) {
      const int stage = writer.acquire();
      if (threadIdx.x == kThreadsPerGroup) shares[stage].index = -1;
      writer.publish();
    }
  }

  /// A warp for each stage, since waiting for a turn and then for the addition outlasts a step.
  ATTNKIT_DEVICE void add_up(int stage, const QuerySums& sums) {
    for (std::uint32_t lap = 0;; lap ^= 1) {
      ring.full[stage].wait(lap);
      const QueryShare share = shares[stage];
      if (share.index < 0) return;
      int* progress = sums.progress + share.index;
      const bool counts = share.turn >= 0;
      bool first = false;
      if (counts && elect_one()) {
        fence_proxy_async();  // here, where the wait for it holds no consumer up
        if (sums.ordered) {
          first = share.turn == 0;
          await_progress(progress, share.turn);
        } else {
          first = claim_or_await(progress);
        }
        tma_store_bulk(reinterpret_cast<QuerySumTile*>(sums.tiles) + share.index, tiles[stage],
                       !first);
        tma_store_wait_read();
      }
      ring.empty[stage].arrive();
      if (counts && elect_one() && (first || sums.ordered)) advance(progress);
    }
  }

 private:
  // No deadlock: earlier turns belong to work with lower numbers, which running blocks have
  // claimed, and a first share waits for nothing.
  ATTNKIT_DEVICE static void await_progress(const int* counter, int turn) {
    spin_until([&] {
      int passed;
      asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(passed) : "l"(counter) : "memory");
      return passed >= turn;
    });
    fence_proxy_async_global();
  }

  /// In no fixed order, whoever comes first writes the sum, so that nothing need clear it. Progress
  /// is then 1 until that write is complete, and 2 after.
  ATTNKIT_DEVICE static bool claim_or_await(int* counter) {
    int before;
    asm volatile("atom.acquire.gpu.global.max.s32 %0, [%1], 1;"
                 : "=r"(before)
                 : "l"(counter)
                 : "memory");
    if (before == 1) await_progress(counter, 2);
    fence_proxy_async_global();
    return before == 0;
  }

  ATTNKIT_DEVICE static void advance(int* counter) {
    tma_store_wait();
    fence_proxy_async_global();
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
  }
};

template <class Element, int kQueries, int kDim>
__global__ void __launch_bounds__(QuerySumTile::kThreads)
    round_query_sums(QuerySums sums, TileSlots slots, SequenceTable sequences, Rows dq,
                     float scale) {
  using Piece = QueryPiece<kQueries, kDim>;
  pdl_wait();
  // Last first: those sums are still in L2.
  const int index = gridDim.x - 1 - blockIdx.x;
  const TileSlots::Tile tile = slots.find(sequences, index % slots.count);
  if (tile.first >= tile.sequence.q_len) return;

  // A sum that had no share holds nothing.
  Accumulator<64> piece{};
  if (sums.progress[index] > 0) {
    piece = reinterpret_cast<const QuerySumTile*>(sums.tiles)[index].read(threadIdx.x);
  }
  piece *= PerRow{scale, scale};
  const int warp = threadIdx.x / kWarpSize, group = warp / kWarpsPerGroup;
  dq.data = static_cast<Element*>(dq.data) + Piece::first_column(group);
  dq.columns -= Piece::first_column(group);
  store_result<Element>(piece, dq, tile.sequence, Axis::kQueries,
                        tile.first + Piece::first_row(group) + warp % kWarpsPerGroup * kRowsPerWarp,
                        index / slots.count);
}

}  // namespace attnkit::gpu::sm90
