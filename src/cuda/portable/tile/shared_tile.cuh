// Tiles in shared memory: filled by a whole block, and read by each warp as a side of a product.
//
// A tile is cut into panels 128 bytes wide. In each row of a panel, 16-byte piece p lies at place
// p ^ row % 8, which spreads the same piece of eight rows over all the banks.
#pragma once

#include "cuda/portable/tile/global_rows.cuh"
#include "cuda/portable/tile/thread_block.cuh"

namespace attnkit::gpu::portable {

inline constexpr unsigned kPieceBytes = sizeof(uint4), kPanelPieces = 8;
inline constexpr unsigned kPanelRowBytes = kPanelPieces * kPieceBytes;

ATTNKIT_DEVICE unsigned swizzled_offset(unsigned row, unsigned piece) {
  return row * kPanelRowBytes + (piece ^ row % kPanelPieces) * kPieceBytes;
}

/// A tile from some row and column on. That row is a multiple of 8, and that column a multiple of
/// the width that is read, or of a panel's.
template <class Stored, int kTileRows>
class TileView {
 public:
  using Element = Stored;

  TileView() = default;
  ATTNKIT_DEVICE TileView(const void* tile, int row, int column)
      : origin_(__cvta_generic_to_shared(tile) + start_of(row, column)), flip_(in_panel(column)) {}

  ATTNKIT_DEVICE LeftBlock<Element> left(int row, int column) const {
    const unsigned lane = lane_index();
    std::uint32_t words[kInstructions][4];
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) {
      ldmatrix(words[i], piece(swizzled_offset(lane % 16, lane / 16), row, column + 8 * i));
    }
    LeftBlock<Element> block;
    memcpy(block.words, words, sizeof(block));
    return block;
  }

  /// Each of 16 rows becomes a column of the right side.
  ATTNKIT_DEVICE void read_rows(RightBlock<Element> (&blocks)[2], int row, int column) const {
    const unsigned lane = lane_index();
    const unsigned own = swizzled_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) {
      std::uint32_t words[4];
      ldmatrix(words, piece(own, row, column + 8 * i));
#pragma unroll
      for (int at = 0; at < 4; ++at) blocks[at / 2].words[2 * i + at % 2] = words[at];
    }
  }

  /// 16 rows by 32 columns. No instruction transposes floats, so a lane reads whole pieces of them,
  /// and block b gets every fourth column from b on.
  ATTNKIT_DEVICE void read_columns(RightBlock<Element> (&blocks)[4], int row, int column) const {
    const unsigned lane = lane_index();
    if constexpr (kIsFloat<Element>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned own = swizzled_offset(thread_column() + i % 2, thread_row());
        const uint4 four = piece(own, row + i / 2 * 8, column);
        blocks[0].words[i] = four.x, blocks[1].words[i] = four.y;
        blocks[2].words[i] = four.z, blocks[3].words[i] = four.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        std::uint32_t words[4];
        ldmatrix<true>(words, piece(swizzled_offset(lane % 16, lane / 16), row, column + 16 * i));
        memcpy(&blocks[2 * i], words, sizeof(words));
      }
    }
  }

 private:
  static constexpr int kInstructions = sizeof(Element) / 2;  // for 16 terms
  static constexpr unsigned kPanelColumns = kPanelRowBytes / sizeof(Element);

  ATTNKIT_DEVICE static unsigned start_of(unsigned row, unsigned column) {
    return (column / kPanelColumns * kTileRows + row) * kPanelRowBytes;
  }

  ATTNKIT_DEVICE static unsigned in_panel(unsigned column) {
    return column % kPanelColumns * sizeof(Element);
  }

  /// The three offsets within a row have no bit in common, so an exclusive or adds them.
  ATTNKIT_DEVICE const uint4& piece(unsigned lane_offset, int row, int column) const {
    const std::uint32_t own = opaque((origin_ + lane_offset) ^ flip_);
    return *static_cast<const uint4*>(
        __cvta_shared_to_generic((own ^ in_panel(column)) + start_of(row, column)));
  }

  std::uint32_t origin_, flip_;
};

template <class Element, int kRows, int kColumns>
class alignas(kPanelRowBytes) SharedTile {
 public:
  /// All `kThreads` of the block start to copy the rows from `first` on. A row for which
  /// `skips(row)` becomes zeros.
  template <int kThreads, class Skips = SkipsNoRow>
  ATTNKIT_DEVICE void load(const GlobalRows<Element>& from, int first, Skips skips = {},
                           int first_column = 0) {
    constexpr int kLanes = lanes_per_row(kThreads);
    static_assert(kLanes * kPerPiece <= kColumns && kThreads / kLanes % 8 == 0);
    const int row = threadIdx.x / kLanes, piece = threadIdx.x % kLanes;
    uint4* target = &this->piece(row, piece);
    const Element* source = from.at(first + row, first_column + piece * kPerPiece);
#pragma unroll
    for (int down = 0; down < kRows; down += kThreads / kLanes) {
      const bool skipped = skips(first + row + down);
#pragma unroll
      for (int right = 0; right < kColumns / kPerPiece; right += kLanes) {
        cp_async_or_zfill(
            target + right * kRows + down * kPanelPieces, source + right * kPerPiece,
            from.has(first + row + down, first_column + (piece + right) * kPerPiece) & !skipped);
      }
      source += kThreads / kLanes * from.stride();
    }
  }

  ATTNKIT_DEVICE uint4& piece(unsigned row, unsigned index) {
    return pieces_[index / kPanelPieces][row][(index ^ row) % kPanelPieces];
  }

  ATTNKIT_DEVICE TileView<Element, kRows> view(int row = 0, int column = 0) const {
    return {pieces_, row, column};
  }

 private:
  static constexpr int kPerPiece = kPieceBytes / sizeof(Element);

  static constexpr int lanes_per_row(int threads) {
    return max_of<int>(kPanelPieces, threads / kRows);
  }

  uint4 pieces_[kColumns / kPerPiece / kPanelPieces][kRows][kPanelPieces];
};

}  // namespace attnkit::gpu::portable
