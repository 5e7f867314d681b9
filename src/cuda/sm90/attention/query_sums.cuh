// How the fused backward makes dq. Each block has only a share of a query tile's gradient, so the
// consumers leave theirs in shared memory and TMA adds it to an fp32 sum in global
// memory.
#pragma once

#include "cuda/sm90/attention/persistent.cuh"
#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {

/// Where a share belongs, and how many shares go before it. A negative index ends the adding, and
/// a share with a negative turn, which is all zeros, is dropped.
struct QueryShare {
  int index;
  int turn;
  int first_slab, slabs;
  int line;  ///< to report to, if this is a work's last share in its stage, or else negative
};

/// One from each stage's warp, once all that it adds for the work has arrived.
inline constexpr int kReportsOfAWork = 2;

template <int kQueries, int kDim, int kStages>
struct QuerySumStages {
  using Slab = RegisterImage<kDim>;
  static constexpr int kSlabs = kQueries / kSlabRows;
  /// More steps than the loading warp can be ahead of the adding.
  static constexpr int kShares = 8;

  Slab slabs[kStages][kSlabs];
  QueryShare shares[kShares];
  Ring<kStages> ring;

  ATTNKIT_DEVICE void init() { ring.init(kSlabs, 1); }

  /// The loading warp writes this.
  ATTNKIT_DEVICE QueryShare& share_of(std::uint32_t step) { return shares[step % kShares]; }

  /// Called by the warps that make the share, once its stage is empty.
  ATTNKIT_DEVICE void hand_over(int stage, int warp, const Accumulator<kDim>& rows) {
    slabs[stage][warp % kSlabs].write(rows);
    ring.full[stage].arrive();
  }

  ATTNKIT_DEVICE void close(std::uint32_t step, int warp) {
    if (warp % kSlabs == 0 && lane_index() == 0) share_of(step).index = -1;
    ring.full[step % kStages].arrive();
  }

  /// A warp for each stage, since waiting for a turn and then for the addition outlasts a step.
  ATTNKIT_DEVICE void add_up(int stage, const QuerySums& sums) {
    for (std::uint32_t step = stage;; step += kStages) {
      ring.full[stage].wait(step / kStages % 2);
      const QueryShare share = share_of(step);
      if (share.index < 0) return;
      int* progress = &sums.tiles[share.index].progress;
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
        tma_store_bulk(reinterpret_cast<Slab*>(sums.values) + share.first_slab, slabs[stage][0],
                       !first, share.slabs * sizeof(Slab));
        tma_store_wait_read();
      }
      ring.empty[stage].arrive();
      if (counts && elect_one() && (first || sums.ordered)) advance(progress);
      if (share.line >= 0 && elect_one()) advance(&sums.tiles[share.line].reports);
    }
  }

 private:
  // No deadlock: earlier turns belong to work with lower numbers, which running blocks have
  // claimed, and a first share waits for nothing.
  ATTNKIT_DEVICE static void await_progress(const int* counter, int turn) {
    spin_until([&] { return load_acquire(counter) >= turn; });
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

}  // namespace attnkit::gpu::sm90
