// Gathers some columns of 64 rows into a tile, widening fp8 on the way. A whole warp calls it, and
// shares a scheduler with the softmax, so it spends few instructions on each copy.
#pragma once

#include <climits>

#include "cuda/sm90/tile/cp_async.cuh"
#include "cuda/sm90/wide/frame.cuh"

namespace attnkit::gpu::sm90 {

/// `first + index * stride` in one instruction, of which the compiler would make five, and of
/// `mad.wide` three.
template <class T>
ATTNKIT_DEVICE T* indexed(T* first, int index, int stride_in_bytes) {
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0;"
      "  mad.lo.cc.s32 low, %1, %2, low; madc.hi.s32 high, %1, %2, high;"
      "  mov.b64 %0, {low, high}; }"
      : "+l"(first)
      : "r"(index), "r"(stride_in_bytes));
  return first;
}

/// `cp_async_or_zfill` to an address in shared memory. Two halves of a sector that land apart make
/// a request to L2 each, unless they go `kThroughL1`.
template <bool kThroughL1>
ATTNKIT_DEVICE void copy_chunk(std::uint32_t to, const void* from, bool copies) {
#define ATTNKIT_COPY(cache)                                          \
  asm volatile(                                                      \
      "{ .reg .pred clears; setp.eq.u32 clears, %2, 0;"              \
      "  cp.async." cache ".shared.global [%0], [%1], 16, clears; }" \
      :                                                              \
      : "r"(to), "l"(from), "r"(static_cast<int>(copies))            \
      : "memory")
  if constexpr (kThroughL1) {
    ATTNKIT_COPY("ca");
  } else {
    ATTNKIT_COPY("cg");
  }
#undef ATTNKIT_COPY
}

inline constexpr int kLineBytes = 128;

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

  /// The consumers must fence the tile for the tensor cores.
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

  /// Shared memory is full, so each lane widens its own chunks where they land.
  template <class Tile>
  ATTNKIT_DEVICE void load_fp8(Tile& tile, int column) const {
    start<Tile::kPanels, 2>(tile, column, columns_);
    const int row = unhoisted_thread() % kWarpSize / kLanes<2>, own = 16 * own_chunk<2>();
    uint4 *landed = &tile.chunk(row, own), *gap = &tile.chunk(row, own + 8);
    cp_async_wait_all();
#pragma unroll 1
    for (int below = 0; below < kPanel; below += kEightRows) {
      uint4 bytes[Tile::kPanels];
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel)
        bytes[panel] = landed[below + panel * kPanel];
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        widen_chunk<Element>(bytes[panel], landed[below + panel * kPanel],
                             gap[below + panel * kPanel]);
      }
    }
    fence_proxy_async();
  }

  /// Calls `copy_row(row, copy)` for each row in which the lane has a chunk, where `copy(panel,
  /// from, exists)` fills that. With a `kSpread` of 2, each is followed by a gap for widening it.
  template <int kSpread = 1, class Tile, class CopyRow>
  ATTNKIT_DEVICE void copy_rows(Tile& tile, CopyRow copy_row) const {
    constexpr int kRowsPerTurn = kWarpSize / kLanes<kSpread>, kBatch = 32 / sizeof(Handle);
    const int offset = unhoisted_thread() % kWarpSize / kLanes<kSpread>;
    const int column = 8 * kSpread * own_chunk<kSpread>();
    const std::uint32_t first = shared_address(&tile.chunk(offset, column));
// Unrolled, the loops of all roles together would outgrow the instruction cache.
#pragma unroll 1
    for (int batch = 0; batch < kWideRows; batch += kBatch * kRowsPerTurn) {
      Handle rows[kBatch];
#pragma unroll
      for (int at = 0; at < kBatch; ++at) rows[at] = rows_.find(batch + at * kRowsPerTurn, offset);
#pragma unroll
      for (int at = 0; at < kBatch; ++at) {
        // Four rows down, the swizzle swaps the halves of a row.
        const int row = at * kRowsPerTurn;
        const std::uint32_t to = (first ^ (row % 8 * 16)) + (batch + row) * kPanelRowBytes;
        copy_row(rows[at], [&](int panel, const char* from, bool exists) {
          copy_chunk<kSpread == 2>(to + panel * Tile::Layout::kPanelBytes, from, exists);
        });
      }
    }
  }

 private:
  /// Starts to copy the rows' bytes from `first` up to `end`.
  template <int kPanels, int kSpread, class Tile>
  ATTNKIT_DEVICE void start(Tile& tile, int first, int end) const {
    constexpr int kBytesPerPanel = kPanelRowBytes / kSpread;
    const int byte = first + 16 * own_chunk<kSpread>();
    int least_sign[kPanels];  // so that one comparison decides each copy
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      least_sign[panel] = opaque(byte + panel * kBytesPerPanel < end ? 0U : INT_MAX);
    }
    copy_rows<kSpread>(tile, [&](Handle row, auto copy) {
      const char* from = rows_.address(row, byte);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy(panel, from + panel * kBytesPerPanel, rows_.sign(row) >= least_sign[panel]);
      }
    });
  }

  /// From a chunk to the same one of the next panel.
  static constexpr int kPanel = SwizzledLayout<kWideRows>::kPanelBytes / sizeof(uint4);

  static constexpr int kEightRows = kSwizzleBytes / sizeof(uint4);

  /// Those that share a row.
  template <int kSpread>
  static constexpr int kLanes = kPanelRowBytes / sizeof(uint4) / kSpread;

  template <int kSpread>
  ATTNKIT_DEVICE static int own_chunk() {
    return unhoisted_thread() % kLanes<kSpread>;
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
