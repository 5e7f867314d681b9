// A block's shared memory, which holds chunks on their way in and then results on their way out.
#pragma once

#include "cuda/portable/general/chunk.cuh"
#include "cuda/runtime/element_types.cuh"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu::general {

template <class Element>
union Workspace {
  using Row = float[kForwardSlab<Element> + 8];  // padded so that rows use different banks

  struct {
    Chunk<Element> passing[kStages], kept[kKeptChunks];
  } chunks;
  Row results[kTileRows];

  ATTNKIT_DEVICE static Workspace& of_block() {
    extern __shared__ __align__(kChunkRowBytes) char memory[];
    return *reinterpret_cast<Workspace*>(memory);
  }

  /// Writes `tile` to `columns` of a matrix; `own` is the address of `lane_row()`, or null to skip
  /// that row. The whole block calls it.
  template <int kColumns>
  ATTNKIT_DEVICE void store(Accumulator<kColumns>& tile, const Matrix& matrix, const char* own,
                            Range columns) {
    static_assert(kColumns <= kForwardSlab<Element>);
    __syncthreads();
    const unsigned thread = unhoisted_thread();
    const int lane = thread % kWarpSize;
    Row* rows = &results[warp_row(thread)];
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* row = rows[lane / kLanesPerRow + 8 * half] + 2 * (lane % kLanesPerRow);
        *reinterpret_cast<float2*>(row + column) = {tile.at(half, column),
                                                    tile.at(half, column + 1)};
      }
    }
    __syncwarp();
    if (matrix.dtype == DType::kFloat32) return write_rows<float>(rows, lane, matrix, own, columns);
    if (matrix.dtype == DType::kFloat16)
      return write_rows<__half>(rows, lane, matrix, own, columns);
    write_rows<__nv_bfloat16>(rows, lane, matrix, own, columns);
  }

 private:
  template <class Stored>
  ATTNKIT_DEVICE static void write_rows(const Row* rows, int lane, const Matrix& matrix,
                                        const char* own, Range columns) {
#pragma unroll 1
    for (int first = 0; first < columns.size(); first += kWarpSize) {
      const int column = first + lane;
      const std::int64_t offset = (columns.begin + column) * matrix.column_bytes;
#pragma unroll 8
      for (int at = 0; at < kRowsPerWarp; ++at) {
        char* row = address_of(at, own);
        if (row != nullptr && column < columns.size()) {
          *reinterpret_cast<Stored*>(row + offset) = static_cast<Stored>(rows[at][column]);
        }
      }
    }
  }
};

inline Queue::Grid grid_of(std::int64_t blocks) {
  static_assert(sizeof(Workspace<float>) == sizeof(Workspace<__half>));
  static_assert(sizeof(Workspace<float>) <= 98 * 1024);
  return {blocks, kThreads, sizeof(Workspace<float>)};
}

/// The columns of a result that one pass makes.
template <int kSlab>
ATTNKIT_HOST_DEVICE Range slab_at(int first, const Matrix& result) {
  return {first, min_of(first + kSlab, result.columns)};
}

}  // namespace attnkit::gpu::general
