// Latents in FlashMLA's fp8 rows. The loaders leave each chunk of fp8 before a gap, and the leader
// widens it there, as the loaders have too few registers to do that quickly.
#pragma once

#include "core/cache/problem.h"
#include "cuda/sm90/wide/row_gather.cuh"

namespace attnkit::gpu::sm90 {

class ScaledRows {
  using Element = __nv_bfloat16;
  using Gather = RowGather<Element, NumberedRows>;

  static constexpr int kFront = 384, kBack = ScaledRow::kRank - kFront;

 public:
  bool is_needed;

  /// Three panels, from `column` on. A row's scales land in the first gap of its front and of its
  /// back.
  ATTNKIT_DEVICE static void load(const NumberedRows& rows, WideTile<Element, 192>& tile,
                                  int column, Mbarrier& done) {
    const Gather gather(rows, ScaledRow::kBytes / 2);
    if (column < kFront) {
      gather.start<3, 2>(tile, column, ScaledRow::kRank);
    } else {
      gather.start<2, 2>(tile, kFront, ScaledRow::kRank);
      gather.start<1, 1, true>(tile.part<ScaledRow::kRope>(kBack), ScaledRow::kRopeAt,
                               ScaledRow::kBytes);
    }
    for (int first = 0; column % kFront == 0 && first < kWideRows; first += kWarpSize) {
      const int row = rows.find(first, lane_index());
      copy_chunk<true>(&tile.chunk(first + lane_index(), 8),
                       rows.address(row, ScaledRow::kScalesAt), row >= 0);
    }
    done.hold_until_copied();
  }

  /// A warp's 16 rows of the front or of the back.
  template <int kColumns>
  ATTNKIT_DEVICE static void widen(WideTile<Element, kColumns>& tile, int first_row) {
    constexpr int kFirst = kColumns == kFront ? 0 : kFront;
    constexpr int kPanels = (kColumns == kFront ? kFront : kBack) / kPanelColumns;
    const int lane = unhoisted_thread() % kWarpSize, column = lane % 4 * 16;
#pragma unroll 1
    for (int row = first_row + lane / 4; row < first_row + kRowsPerWarp; row += 8) {
      const auto chunk = [&](int panel, int half) -> uint4& {
        return tile.template part<kPanelColumns>(panel * kPanelColumns)
            .chunk(row, column + 8 * half);
      };
      const auto [a, b, c, d] = tile.chunk(row, 8);
      const std::uint32_t scales[]{a, b, c, d};
      uint4 next = chunk(0, 0);
      __syncwarp();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint4 bytes = next;
        if (panel + 1 < kPanels) next = chunk(panel + 1, 0);
        const float scale =
            __uint_as_float(scales[(kFirst + panel * kPanelColumns) / ScaledRow::kColumnsPerScale]);
        chunk(panel, 0) = scaled(bytes.x, bytes.y, scale);
        chunk(panel, 1) = scaled(bytes.z, bytes.w, scale);
      }
    }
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
};

}  // namespace attnkit::gpu::sm90
