// An fp8 cache meets the tensor cores as fp16, which takes one instruction for two elements where
// bf16 takes four.
#pragma once

#include "cuda/sm90/tile/roles.cuh"

namespace attnkit::gpu::sm90 {

/// Rows of fp8 as they are stored, in 16-bit columns and whole panels.
template <int kRows, int kDim>
using Fp8Tile = SharedTile<std::uint16_t, kRows, round_up(kDim / 2, kPanelColumns)>;

/// By `kThreads` threads. Eight neighbours take the same chunk of eight rows, which the swizzle
/// spreads over all banks, and a thread's later chunks lie at fixed distances.
template <int kThreads, int kRows, int kDim>
ATTNKIT_DEVICE void widen_tile(SharedTile<__half, kRows, kDim>& to, Fp8Tile<kRows, kDim>& from,
                               int thread) {
  constexpr int kChunks = min_of(kDim / 16, kThreads / 8), kRowsPerPass = kThreads / kChunks;
  constexpr int kBatch = 4, kChunksPerRow = kPanelRowBytes / sizeof(uint4);
  __builtin_assume(__isShared(&to));
  const int row = thread % 8 + thread / (8 * kChunks) * 8;
#pragma unroll 1
  for (int chunk = thread / 8 % kChunks; chunk < kDim / 16; chunk += kChunks) {
    const uint4* source = &from.chunk(row, 8 * chunk);
    uint4 *low = &to.chunk(row, 16 * chunk), *high = &to.chunk(row, 16 * chunk + 8);
#pragma unroll
    for (int first = 0; first < kRows; first += kBatch * kRowsPerPass) {
      const auto offset = [&](int i) { return (first + i * kRowsPerPass) * kChunksPerRow; };
      uint4 bytes[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) bytes[i] = source[offset(i)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        widen_chunk<__half>(bytes[i], low[offset(i)], high[offset(i)]);
    }
  }
}

/// Turns a warp's 16 rows of bf16 into fp16, in place. Each row is scaled by the power of two that
/// brings its largest element near the top of fp16's range, so none that matters loses a bit.
/// Returns the factors that undo that.
template <int kRows, int kDim>
ATTNKIT_DEVICE PerRow rows_to_half(SharedTile<__half, kRows, kDim>& tile, int first_row) {
  constexpr int kBias = 127, kTopExponent = 14;
  RegisterOperand<__half, kDim> rows = tile.load_rows(first_row);
  PerRow undo;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    std::uint32_t largest = 0;
#pragma unroll
    for (int at = half; at < kDim / 4; at += 2) {
      largest = __vmaxu2(largest, rows.pairs[at] & 0x7FFF7FFF);
    }
    const int biased = max_over<kLanesPerRow>(max(largest >> 16, largest & 0xFFFF)) >> 7;
    const int excess = clamp_to(biased - kBias - kTopExponent, 1 - kBias, kBias - 1);
    undo.of[half] = __int_as_float((kBias + excess) << 23);
    const float factor = __int_as_float((kBias - excess) << 23);
#pragma unroll
    for (int at = half; at < kDim / 4; at += 2) {
      const float2 pair = unpack<__nv_bfloat16>(rows.pairs[at]);
      rows.pairs[at] = pack<__half>(pair.x * factor, pair.y * factor);
    }
  }
  tile.store(first_row, rows);
  fence_proxy_async();
  return undo;
}

}  // namespace attnkit::gpu::sm90
