// Asynchronous copies by the Tensor Memory Accelerator. One thread starts each, and a load
// completes on an mbarrier.
#pragma once

#include "cuda/schedule/tiling.h"
#include "cuda/sm90/tile/ring.cuh"
#include "cuda/sm90/tile/tensor_map.h"

namespace attnkit::gpu::sm90 {

/// Waits until this thread's stores have read their shared memory.
ATTNKIT_DEVICE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// The rows of one head of one sequence.
class TmaRows {
 public:
  ATTNKIT_DEVICE TmaRows(const TensorMap& array, const Sequence& sequence, Axis axis, int head)
      : map_(&array.map), head_(head), batch_(sequence.index), window_(array.window_rows) {
    if (window_ != 0) {
      row_zero_ = window_ - length_of(sequence, axis);
      batch_ = begin_of(sequence, axis) + length_of(sequence, axis);
    }
  }

  template <class Tile>
  ATTNKIT_DEVICE void load_async(Tile& tile, int first_row, Mbarrier& done,
                                 int first_column = 0) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
          :
          : "r"(shared_address(tile.panels[panel])), "l"(map_),
            "r"(first_column + panel * kPanelColumns), "r"(row_zero_ + first_row), "r"(head_),
            "r"(batch_), "r"(window_), "r"(done.address())
          : "memory");
    }
  }

  /// For a cluster of two blocks that both call this. Each loads every other panel for both.
  template <class Tile>
  ATTNKIT_DEVICE void multicast_async(Tile& tile, int first_row, Mbarrier& done,
                                      int first_column) const {
    const int own = (first_column / kPanelColumns + blockIdx.x) % 2;
#pragma unroll
    for (int pair = 0; pair < Tile::kPanels; pair += 2) {
      if (pair + own >= Tile::kPanels) break;
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
          :
          : "r"(shared_address(tile.panels[pair + own])), "l"(map_),
            "r"(first_column + (pair + own) * kPanelColumns), "r"(row_zero_ + first_row),
            "r"(head_), "r"(batch_), "r"(window_), "r"(done.address()), "h"(std::uint16_t{3})
          : "memory");
    }
  }

  /// Loads the next stage of a ring. The whole warp calls this one.
  template <class Tile, int kStages>
  ATTNKIT_DEVICE void load_next(RingWriter<kStages>& ring, Tile (&stages)[kStages],
                                int first_row) const {
    ring.fill(sizeof(Tile),
              [&](int stage, Mbarrier& done) { load_async(stages[stage], first_row, done); });
  }

  /// Stores a warp's 16 rows by way of `tile`, from `tile_row` on; stores from registers would hold
  /// the warp up while every block writes at once. The whole warp calls this one, and the array's
  /// map is made for 16 rows. A `first_row` below 0 stores nothing. `kReused` first waits for
  /// the earlier stores to leave shared memory.
  template <bool kReused = true, class Operand, class Tile>
  ATTNKIT_DEVICE void store_async(const Operand& rows, Tile& tile, int tile_row, int first_row,
                                  int first_column = 0) const {
    if constexpr (kReused) tma_store_wait_read();
    __syncwarp();
    tile.store(tile_row, rows);
    fence_proxy_async();
    __syncwarp();
    if (first_row >= 0 && elect_one()) store_tile_async(tile, tile_row, first_row, first_column);
  }

  /// Stores as many rows of `tile` as the array's map is made for.
  template <class Tile>
  ATTNKIT_DEVICE void store_tile_async(const Tile& tile, int tile_row, int first_row,
                                       int first_column) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];"
          :
          : "r"(shared_address(tile.panels[panel]) + tile_row * kPanelRowBytes), "l"(map_),
            "r"(first_column + panel * kPanelColumns), "r"(row_zero_ + first_row), "r"(head_),
            "r"(batch_), "r"(window_)
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }

  /// Brings a tile into L2 while its place in shared memory is still in use.
  template <class Tile>
  ATTNKIT_DEVICE void prefetch(int first_row) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
                   :
                   : "l"(map_), "r"(panel * kPanelColumns), "r"(row_zero_ + first_row), "r"(head_),
                     "r"(batch_), "r"(window_));
    }
  }

 private:
  const CUtensorMap* map_;
  int head_, batch_, window_, row_zero_ = 0;
};

/// A run of rows of one head in one page of a cache. Page -1 reads as zeros.
class TmaPageRows {
 public:
  ATTNKIT_DEVICE TmaPageRows(const TensorMap& cache, int page, int first_row, int head,
                             std::uint64_t l2_policy)
      : map_(&cache.map), page_(page), row_(first_row), head_(head), policy_(l2_policy) {}

  /// The rows, and the signal, go to the same place in each of the cluster's `blocks`.
  template <class Tile>
  ATTNKIT_DEVICE void load_async(Tile& tile, int panel, int tile_row, int first_column,
                                 Mbarrier& done, int blocks) const {
    const int column = first_column + panel * kPanelColumns;
    const std::uint32_t to = shared_address(tile.panels[panel]) + tile_row * kPanelRowBytes;
    if (blocks > 1) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %8, %4, 0}], [%5], %6, %7;"
          :
          : "r"(to), "l"(map_), "r"(column), "r"(row_), "r"(page_), "r"(done.address()),
            "h"(static_cast<std::uint16_t>((1 << blocks) - 1)), "l"(policy_), "r"(head_)
          : "memory");
      return;
    }
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %7, %4, 0}], [%5], %6;"
        :
        : "r"(to), "l"(map_), "r"(column), "r"(row_), "r"(page_), "r"(done.address()), "l"(policy_),
          "r"(head_)
        : "memory");
  }

 private:
  const CUtensorMap* map_;
  int page_, row_, head_;
  std::uint64_t policy_;
};

template <class Block>
ATTNKIT_DEVICE void tma_load_bulk(Block& to, const void* from, Mbarrier& done,
                                  int bytes = sizeof(Block)) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(&to)), "l"(from), "r"(bytes), "r"(done.address())
      : "memory");
}

/// Writes a block of floats to global memory, or adds it to what is there.
template <class Block>
ATTNKIT_DEVICE void tma_store_bulk(Block* to, const Block& from, bool add,
                                   int bytes = sizeof(Block)) {
  if (add) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                 :
                 : "l"(to), "r"(shared_address(&from)), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 :
                 : "l"(to), "r"(shared_address(&from)), "r"(bytes)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Asks for some bytes of global memory to be in L2.
ATTNKIT_DEVICE void tma_prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/// Waits until this thread's stores have reached global memory.
ATTNKIT_DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/// Orders this thread's ordinary accesses to global memory with TMA's.
ATTNKIT_DEVICE void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace attnkit::gpu::sm90
