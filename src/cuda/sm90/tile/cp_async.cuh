// Asynchronous copies of 16 bytes for each thread, for rows that TMA cannot describe.
#pragma once

#include "core/mask/band.h"
#include "cuda/ptx/l2_policy.cuh"
#include "cuda/sm90/tile/shared_tile.cuh"

namespace attnkit::gpu::sm90 {

ATTNKIT_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// A tile's rows, each from an address of its own. A whole warp calls everything here.
template <int kRows>
class GatheredRows {
 public:
  /// `row_at(row)` gives an address, or null for zeros. Lanes ask for different rows.
  template <class RowAt>
  ATTNKIT_DEVICE explicit GatheredRows(RowAt row_at) {
#pragma unroll
    for (int at = 0; at < kRowsPerLane; ++at) {
      rows_[at] = reinterpret_cast<std::uintptr_t>(row_at(at * kWarpSize + lane_index()));
    }
  }

  /// Fills `kPanels` panels from `first_panel` on with the rows' `bytes`, and zeros after them.
  /// Neighbours in the warp share out the chunks of each one's rows in turn.
  template <int kPanels, class Tile>
  ATTNKIT_DEVICE void load_async(Tile& tile, int first_panel, Range bytes) const {
    constexpr int kLanes = kPanelRowBytes / 16;
    const int lane = unhoisted_thread() % kWarpSize, chunk = lane % kLanes;
    const int first_row = lane / kLanes * kLanes;
#pragma unroll
    for (int at = 0; at < kRowsPerLane; ++at) {
#pragma unroll
      for (int neighbour = 0; neighbour < kLanes; ++neighbour) {
        const std::uintptr_t source = __shfl_sync(kAllLanes, rows_[at], neighbour, kLanes);
        uint4* to = &tile.chunk(at * kWarpSize + first_row + neighbour,
                                first_panel * kPanelColumns + chunk * 8);
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          const int byte = bytes.begin + 16 * chunk + 16 * kLanes * panel;
          cp_async_or_zfill(to + panel * Tile::Layout::kPanelBytes / sizeof(uint4),
                            reinterpret_cast<const char*>(source) + byte,
                            (source != 0) & (byte < bytes.end));
        }
      }
    }
  }

 private:
  static constexpr int kRowsPerLane = kRows / kWarpSize;

  std::uintptr_t rows_[kRowsPerLane];
};

}  // namespace attnkit::gpu::sm90
