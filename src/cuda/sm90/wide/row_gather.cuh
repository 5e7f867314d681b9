// Gathers some columns of 64 rows into a tile, widening fp8 on the way. A whole warp calls it.
#pragma once

#include "core/cache/problem.h"
#include "cuda/sm90/tile/cp_async.cuh"
#include "cuda/sm90/wide/frame.cuh"

namespace attnkit::gpu::sm90 {

template <class Element>
class RowGather {
 public:
  /// `row_at(row)` gives an address, or null for zeros. A row has so many `columns`.
  template <class RowAt>
  ATTNKIT_DEVICE RowGather(RowAt row_at, int columns) : rows_(row_at), columns_(columns) {}

  /// The consumers must fence the tile.
  template <class Tile>
  ATTNKIT_DEVICE void load_async(Tile& tile, int column, Mbarrier& done) const {
    rows_.template load_async<Tile::kPanels>(tile, 0, {2 * column, 2 * columns_});
    done.hold_until_copied();
  }

  /// For the odd tile among those that TMA loads.
  template <class Tile>
  ATTNKIT_DEVICE void load_and_fence(Tile& tile, int column) const {
    rows_.template load_async<Tile::kPanels>(tile, 0, {2 * column, 2 * columns_});
    cp_async_wait_all();
    fence_proxy_async();
  }

  template <class Tile>
  ATTNKIT_DEVICE void load_fp8(Tile& tile, int column) const {
    rows_.template load_async<Tile::kPanels, 2>(tile, 0, {column, columns_});
    widen<Tile::kPanels>(tile, [](int, int, uint4 bytes, uint4& low, uint4& high) {
      widen_chunk<Element>(bytes, low, high);
    });
  }

  /// Three panels of ScaledRows, which meet at most two scales.
  ATTNKIT_DEVICE void load_scaled(WideTile<Element, 192>& tile, int column) const {
    constexpr int kRun = ScaledRow::kColumnsPerScale;
    const bool ends_with_rope = column + 192 > ScaledRow::kRank;
    rows_.template load_async<2, 2>(tile, 0, {column, kMaxLength});
    if (ends_with_rope) {
      rows_.template load_async<1>(tile, 2, {ScaledRow::kRopeAt, kMaxLength});
    } else {
      rows_.template load_async<1, 2>(tile, 2, {column + 128, kMaxLength});
    }
    const auto scales_of = [&](int half) {
      const auto* row = static_cast<const float*>(rows_.own(half));
      if (row == nullptr) return float2{};
      const float* scales = row + ScaledRow::kScalesAt / 4 + column / kRun;
      return float2{__ldg(scales), __ldg(scales + (ends_with_rope ? 0 : 1))};
    };
    const float2 upper = scales_of(0), lower = scales_of(1);
    widen<3>(tile, [&](int row, int panel, uint4 bytes, uint4& low, uint4& high) {
      if (panel == 2 && ends_with_rope) return;
      const float2 own = row < kWarpSize ? upper : lower;
      const bool second = column % kRun + panel * kPanelColumns >= kRun;
      const float scale = __shfl_sync(kAllLanes, second ? own.y : own.x, row);
      low = scaled(bytes.x, bytes.y, scale);
      high = scaled(bytes.z, bytes.w, scale);
    });
  }

 private:
  ATTNKIT_DEVICE static uint4 scaled(std::uint32_t first, std::uint32_t second, float scale) {
    const auto times = [&](std::uint32_t halves) {
      const float2 pair = unpack<__half>(halves);
      return pack<Element>(pair.x * scale, pair.y * scale);
    };
    const uint2 a = widen_fp8<__half>(first), b = widen_fp8<__half>(second);
    return {times(a.x), times(a.y), times(b.x), times(b.y)};
  }

  /// Shared memory is full, so each lane widens its own chunks where they land.
  template <int kPanels, class Tile, class Widen>
  ATTNKIT_DEVICE static void widen(Tile& tile, Widen widen_one) {
    constexpr int kLanes = kPanelColumns / 16;
    cp_async_wait_all();
    const int first_row = lane_index() / kLanes * kLanes, column = lane_index() % kLanes * 16;
#pragma unroll 1
    for (int turn = 0; turn < kWideRows / kWarpSize * kLanes; ++turn) {
      const int row = turn / kLanes * kWarpSize + first_row + turn % kLanes;
      const auto chunk = [&](int panel, int half) -> uint4& {
        return (&tile.chunk(row, column + 8 * half))[panel * Tile::Layout::kPanelBytes / 16];
      };
      uint4 landed[kPanels];
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) landed[panel] = chunk(panel, 0);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        widen_one(row, panel, landed[panel], chunk(panel, 0), chunk(panel, 1));
      }
    }
  }

  GatheredRows<kWideRows> rows_;
  int columns_;
};

}  // namespace attnkit::gpu::sm90
