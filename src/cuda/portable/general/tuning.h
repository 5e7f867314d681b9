// The general kernels' tile shapes, and the reason for each.
#pragma once

namespace attnkit::gpu::general {

/// Both sides of a tile of scores: one cell of a mask plan, and 16 rows for each of four warps.
inline constexpr int kTileRows = 64;
inline constexpr int kThreads = 128;

/// A chunk is this much of each row of a tile: one cache line, and every bank of shared memory.
inline constexpr int kChunkRowBytes = 128;

/// Twelve chunks make 96 KB, which every GPU can give a block. Three passing chunks load while one
/// is multiplied.
inline constexpr int kStages = 4, kKeptChunks = 8;
inline constexpr int kBlocksPerMultiprocessor = 2;

/// How many columns of a result fit the registers. A wider one is made in slabs, each of which
/// computes the scores again. The backward holds two tiles of scores, and fp32 operands take more
/// registers.
template <class Element>
inline constexpr int kForwardSlab = sizeof(Element) == 2 ? 256 : 128;
template <class Element>
inline constexpr int kBackwardSlab = sizeof(Element) == 2 ? 192 : 128;

}  // namespace attnkit::gpu::general
