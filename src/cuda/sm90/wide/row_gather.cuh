// Gathers some columns of 64 rows into a tile, widening fp8 on the way. A whole warp calls it, and
// shares a scheduler with the softmax, so it spends few instructions on each copy.
#pragma once

#include <climits>

#include "core/cache/problem.h"
#include "cuda/sm90/tile/cp_async.cuh"
#include "cuda/sm90/wide/frame.cuh"

namespace attnkit::gpu::sm90 {

/// `first + index * stride` in one instruction, of which the compiler would make five.
template <class T>
ATTNKIT_DEVICE T* indexed(T* first, int index, int stride_in_bytes) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(first) : "r"(index), "r"(stride_in_bytes));
  return first;
}

inline constexpr int kLineBytes = 128;

ATTNKIT_DEVICE void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

/// Rows of which each lane has worked out two addresses. Null reads as zeros.
class LaneRows {
 public:
  using Handle = std::uintptr_t;

  template <class RowAt>
  ATTNKIT_DEVICE explicit LaneRows(RowAt row_at)
      : own_{reinterpret_cast<Handle>(row_at(lane_index())),
             reinterpret_cast<Handle>(row_at(kWarpSize + lane_index()))} {}

  /// Of row `first + offset`. Lanes differ only in the offset.
  ATTNKIT_DEVICE Handle find(int first, int offset) const {
    return __shfl_sync(kAllLanes, first < kWarpSize ? own_[0] : own_[1], first + offset);
  }
  /// Negative for a row of zeros.
 ATTNKIT_DEVICE static int sign(Handle row) { return row != 0 ? 0 : -1; }
  ATTNKIT_DEVICE static const char* address(Handle row, int byte) {
    return reinterpret_cast<const char*>(row) + byte;
  }

 private:
  Handle own_[2];
};

/// Rows whose numbers lie in shared memory. A negative one reads as zeros.
struct NumberedRows {
  using Handle = int;

  const int* numbers;
  const char* first_row;
  int stride;  ///< in bytes

  ATTNKIT_DEVICE Handle find(int first, int offset) const { return numbers[first + offset]; }
  ATTNKIT_DEVICE static int sign(Handle row) { return row; }
  ATTNKIT_DEVICE const char* address(Handle row, int byte) const {
    return indexed(first_row + byte, row, stride);
  }

  /// Brings the first `bytes` of each row into L2.
  template <int kMostBytes>
  ATTNKIT_DEVICE void prefetch(int bytes) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = numbers[half * kWarpSize + lane_index()];
      if (row < 0) continue;
      const char* first = address(row, 0);
#pragma unroll
      for (int at = 0; at < kMostBytes; at += kLineBytes) {
        if (at < bytes) prefetch_to_l2(first + at);
      }
      prefetch_to_l2(first + bytes - 1);
    }
  }
};

template <class Element, class Source>
class RowGather {
  using Handle = typename Source::Handle;

 public:
  /// Past its `columns`, a row reads as zeros.
  ATTNKIT_DEVICE RowGather(const Source& rows, int columns) : rows_(rows), columns_(columns) {}

  template <class Tile>
  ATTNKIT_DEVICE void load_async(Tile& tile, int column) const {
    start<Tile::kPanels, 1>(tile, 2 * column, 2 * columns_);
  }

  /// The consumers must fence the tile for the tensor cores, as they must one of fp8.
  template <class Tile>
  ATTNKIT_DEVICE void load(Tile& tile, int column, Mbarrier& done) const {
    load_async(tile, column);
    done.hold_until_copied();
  }

  /// For the odd tile among those that TMA loads.
  template <class Tile>
  ATTNKIT_DEVICE void load_and_fence(Tile& tile, int column) const {
    load_async(tile, column);
    cp_async_wait_all();
    fence_proxy_async();
  }

  template <class Tile>
  ATTNKIT_DEVICE void load_fp8(Tile& tile, int column) const {
    start<Tile::kPanels, 2>(tile, column, columns_);
    widen<Tile::kPanels>(tile, [](const uint4*, int) { return 0.0F; },
                         [](uint4 bytes, float, uint4& low, uint4& high) { widen_chunk<Element>(bytes, low, high); });
  }

  /// Three panels of ScaledRows. A row's scales land in its last gap.
  template <class Tile>
  ATTNKIT_DEVICE void load_scaled(Tile& tile, int column) const {
    static_assert(Tile::kPanels == 3);
    const bool ends_with_rope = column + 192 > ScaledRow::kRank;
    const int last = ends_with_rope ? 1 : 2;
 for_each_row<2>(tile, [&](auto row, uint4* to, uint4* gap) {
      const char* from = rows_.address(row, column + 16 * own_chunk<2>());
      const bool exists = rows_.sign(row) >= 0;
      cp_async_or_zfill(to, from, exists);
      cp_async_or_zfill(to + kPanel, from + kPanelColumns, exists);
      if (!ends_with_rope) cp_async_or_zfill(to + 2 * kPanel, from + 2 * kPanelColumns, exists);
      cp_async<16, true>(gap + last * kPanel, rows_.address(row, ScaledRow::kScalesAt), exists ? 16 : 0);
    });
    if (ends_with_rope) {
      start<1, 1>(tile.template part<kPanelColumns>(128), ScaledRow::kRopeAt, ScaledRow::kBytes);
    }
    const auto scale_of = [&](const uint4* gap, int panel) {
      const int run = (column + panel * kPanelColumns) / ScaledRow::kColumnsPerScale;
      return reinterpret_cast<const float*>(gap + last * kPanel)[run];
    };
    const auto widen_scaled = [](uint4 bytes, float scale, uint4& low, uint4& high) {
      low = scaled(bytes.x, bytes.y, scale);
      high = scaled(bytes.z, bytes.w, scale);
    };
    ends_with_rope ? widen<2>(tile, scale_of, widen_scaled) : widen<3>(tile, scale_of, widen_scaled);
  }

 private:
  /// From a chunk to the same one of the next panel.
  static constexpr int kPanel = SwizzledLayout<kWideRows>::kPanelBytes / sizeof(uint4);

  /// With a `kSpread` of 2, each chunk is followed by a gap into which it can be widened.
  template <int kSpread>
  static constexpr int kLanes = kPanelRowBytes / sizeof(uint4) / kSpread;

  template <int kSpread>
  ATTNKIT_DEVICE static int own_chunk() {
    return unhoisted_thread() % kLanes<kSpread>;
  }

  /// Calls `copy(row, chunk, gap)` for each row in which the lane has a chunk.
  template <int kSpread, class Tile, class Copy>
  ATTNKIT_DEVICE void for_each_row(Tile& tile, Copy copy) const {
    constexpr int kRowsPerTurn = kWarpSize / kLanes<kSpread>, kBatch = 32 / sizeof(Handle);
    const int offset = unhoisted_thread() % kWarpSize / kLanes<kSpread>;
    const int column = 8 * kSpread * own_chunk<kSpread>();
    // The swizzle repeats after 8 rows.
    uint4* chunks[]{&tile.chunk(offset, column),
                    kSpread == 1 ? &tile.chunk(offset + 4, column) : &tile.chunk(offset, column + 8)};
#pragma unroll
    for (int first = 0; first < kWideRows; first += kBatch * kRowsPerTurn) {
      Handle rows[kBatch];
#pragma unroll
      for (int at = 0; at < kBatch; ++at) rows[at] = rows_.find(first + at * kRowsPerTurn, offset);
#pragma unroll
      for (int at = 0; at < kBatch; ++at) {
        const int row = first + at * kRowsPerTurn, below = row / 8 * kSwizzleBytes / sizeof(uint4);
        copy(rows[at], chunks[row % 8 / 4] + below, chunks[1] + below);
 if (kSpread == 2 && row + kRowsPerTurn == kWideRows / 2) cp_async_commit();
      }
    }
  }

  /// Starts to copy the rows' bytes from `first` up to `end`.
  template <int kPanels, int kSpread, class Tile>
  ATTNKIT_DEVICE void start(Tile& tile, int first, int end) const {
    constexpr int kStep = kPanelRowBytes / kSpread;
    const int byte = first + 16 * own_chunk<kSpread>();
    int least_sign[kPanels];  // so that one comparison decides each copy
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) { least_sign[panel] = opaque(byte + panel * kStep < end ? 0U : INT_MAX); }
    for_each_row<kSpread>(tile, [&](Handle row, uint4* to, uint4*) {
      const char* from = rows_.address(row, byte);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        cp_async_or_zfill(to + panel * kPanel, from + panel * kStep, rows_.sign(row) >= least_sign[panel]);
      }
    });
  }

  /// Shared memory is full, so each lane widens its own chunks where they land.
  /// It reads one chunk ahead, as shared memory is slow to answer beside the products.
  template <int kPanels, class Tile, class ScaleOf, class Widen>
  ATTNKIT_DEVICE static void widen(Tile& tile, ScaleOf scale_of, Widen widen_one) {
    constexpr int kTurn = kSwizzleBytes / sizeof(uint4);
    const int row = unhoisted_thread() % kWarpSize / kLanes<2>, column = 16 * own_chunk<2>();
    uint4 *landed = &tile.chunk(row, column), *gap = &tile.chunk(row, column + 8);
    // The upper half is a group of its own, and has landed by now.
 cp_async_commit();
 cp_async_wait<1>();
 uint4 next = *landed;
    float next_scale = scale_of(gap, 0);
#pragma unroll 1
    for (int below = 0; below < kPanel; below += kTurn) {
 if (below + kTurn == kPanel / 2) cp_async_wait<0>();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint4 bytes = next;
        const float scale = next_scale;
        const int next_panel = (panel + 1) % kPanels;
        const int next_row = next_panel > 0 ? below : (below + kTurn) % kPanel;
        next = landed[next_row + next_panel * kPanel];
        next_scale = scale_of(gap + next_row, next_panel);
        asm volatile("" ::: "memory");
        widen_one(bytes, scale, landed[below + panel * kPanel], gap[below + panel * kPanel]);
      }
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

  Source rows_;
  int columns_;
};

/// `row_at(row)` gives an address, or null for zeros. Lanes ask for different rows.
template <class Element, class RowAt>
ATTNKIT_DEVICE auto gather_rows(RowAt row_at, int columns) {
  return RowGather<Element, LaneRows>(LaneRows(row_at), columns);
}

}  // namespace attnkit::gpu::sm90
