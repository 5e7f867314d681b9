// Latents in FlashMLA's fp8 rows. They land at the start of their piece of the tile, and are
// widened there. That takes as long as the products, so the leader and the loaders share it:
//
//   panel of a piece    0                        1                            2
//   in the front        128 columns, leader's    64, loader's; the scales
//   in the back         128 columns, leader's    the scales                   RoPE
#pragma once

#include "core/cache/problem.h"
#include "cuda/sm90/wide/row_gather.cuh"

namespace attnkit::gpu::sm90 {

class ScaledRows {
  using Element = __nv_bfloat16;

  static constexpr int kFront = 384, kPiece = kFront / 2;
  static constexpr int kScalesChunk = 7;

  using Piece = WideTile<Element, kPiece>;

 public:
  bool is_needed;

  /// The piece from `column` on.
  ATTNKIT_DEVICE static void load(const NumberedRows& rows, Piece& piece, int column,
                                  Mbarrier& done) {
    const RowGather<Element, NumberedRows> gather(rows, ScaledRow::kBytes / 2);
    const bool is_front = column < kFront;
    const int chunk = unhoisted_thread() % 8;
    const bool has_scales = chunk == kScalesChunk;
    const int first = column + 16 * chunk;
    const int second = has_scales ? ScaledRow::kScalesAt : first + kPanelRowBytes;
    const int least_row = opaque(has_scales || (is_front && chunk < 4) ? 0U : INT_MAX);
    gather.copy_rows(piece, [&](int row, auto copy) {
      const char* from = rows.address(row, first);
      copy(0, from, row >= 0);
      copy(1, from + (second - first), row >= least_row);
      if (!is_front) copy(2, from + (ScaledRow::kRopeAt - kFront), row >= 0);
    });
    if (!is_front) return done.hold_until_copied();
    cp_async_wait_all();
    __syncwarp();
#pragma unroll 1
    for (int row = 0; row < kWideRows; row += kRowsPerWarp) widen_panels<2, 3>(piece, column, row);
  }

  /// What the loaders have left of a warp's 16 rows.
  ATTNKIT_DEVICE static void widen(Piece& piece, int column, int first_row) {
    widen_panels<0, 2>(piece, column, first_row);
  }

 private:
  /// Makes some panels of 16 rows. All is read before anything is overwritten.
  template <int kFirst, int kEnd>
  ATTNKIT_DEVICE static void widen_panels(Piece& piece, int column, int first_row) {
    constexpr int kCount = 2 * (kEnd - kFirst);
    // Neighbouring rows of this order share no bank, in the reads or in the writes.
    const int lane = unhoisted_thread() % kWarpSize, row = first_row + ((lane / 4) ^ (lane & 4));
    const auto chunk = [&](int half, int panel, int own_column) -> uint4& {
      const int offset = panel * Piece::Layout::kPanelBytes + half * kSwizzleBytes;
      return (&piece.chunk(row, own_column))[offset / sizeof(uint4)];
    };
    uint4 bytes[kCount];
    float scales[kCount];
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      const int panel = kFirst + at / 2;
      const int run = (column + panel * kPanelColumns) / ScaledRow::kColumnsPerScale;
      bytes[at] = chunk(at % 2, panel / 2, panel % 2 * 32 + lane % 4 * 8);
      scales[at] = reinterpret_cast<const float*>(&chunk(at % 2, 1, 8 * kScalesChunk))[run];
    }
    __syncwarp();
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      const auto [a, b, c, d] = bytes[at];
      chunk(at % 2, kFirst + at / 2, lane % 4 * 16) = scaled(a, b, scales[at]);
      chunk(at % 2, kFirst + at / 2, lane % 4 * 16 + 8) = scaled(c, d, scales[at]);
    }
  }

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
