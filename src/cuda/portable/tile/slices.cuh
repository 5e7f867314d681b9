// Warps that share their rows, and have a slice of the columns each, make partial products.
#pragma once

#include "cuda/portable/tile/products.cuh"

namespace attnkit::gpu::portable {

/// Adds up `kTiles` tiles of partial products over each `kSlices` neighbouring warps. It lives in
/// shared memory, and the block must synchronise between one use and the next.
template <int kWarps, int kSlices, int kColumns, int kTiles>
class SliceAdder {
 public:
  using Tile = Sums<kRowsPerWarp, kColumns>;

  /// Every warp gets the same sums, with the slices added in their order.
  template <class... Tiles>
  ATTNKIT_DEVICE void add_up(int warp, Tiles&... tiles) {
    const auto for_each_quad = [&](int owner, auto visit) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        int at = 0;
        (visit(quads_[owner][at++][i][lane_index()], &tiles.parts[0].values[4 * i]), ...);
      }
    };
    for_each_quad(warp, [](float4& quad, const float* own) {
      quad = {own[0], own[1], own[2], own[3]};
    });
    __barrier_sync_count(1 + warp / kSlices, kSlices * kWarpSize);  // 0 is the whole block's
    const auto add = [](float4 quad, float* own) {
      own[0] += quad.x, own[1] += quad.y, own[2] += quad.z, own[3] += quad.w;
    };
    if constexpr (kSlices == 2) {
      for_each_quad(warp ^ 1, add);  // two terms have the same sum in either order
    } else {
      ((tiles = Tile{}), ...);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        for_each_quad(warp / kSlices * kSlices + slice, add);
      }
    }
  }

 private:
  static constexpr int kQuads = Accumulator<kColumns>::kSize / 4;

  float4 quads_[kWarps][kTiles][kQuads][kWarpSize];
};

}  // namespace attnkit::gpu::portable
