// Tiles of 16-bit elements in shared memory, laid out as TMA writes them and wgmma reads them.
#pragma once

#include "cuda/ptx/instructions.cuh"
#include "cuda/sm90/tile/swizzle.h"

namespace attnkit::gpu::sm90 {

ATTNKIT_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// One side of a product: `kExtent` rows (left) or columns (right) of the result, summed over
/// `kDepth`. It is transposed when the sum runs down the rows of its tile.
template <class Element, int kExtent, int kDepth, bool kTransposed, class Layout>
struct SharedOperand {
  std::uint32_t address;

  ATTNKIT_DEVICE std::uint64_t descriptor(int depth) const {
    return Layout::descriptor(address,
                              kTransposed ? Layout::offset(depth, 0) : Layout::offset(0, depth));
  }
};

template <class Element, int kRows, int kColumns>
struct alignas(kSwizzleBytes) SharedTile {
  using Layout = SwizzledLayout<kRows>;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static_assert(sizeof(Element) == 2 && kColumns % kPanelColumns == 0);

  Element panels[kPanels][kRows * kPanelColumns];

  /// Some rows, to be summed along. `first` is a multiple of 8.
  template <int kCount = kRows>
  ATTNKIT_DEVICE auto rows(int first = 0) const {
    return SharedOperand<Element, kCount, kColumns, false, Layout>{shared_address(this) +
                                                                   first * kPanelRowBytes};
  }

  /// All rows, to be summed along some columns. `first` is a multiple of 64.
  template <int kCount>
  ATTNKIT_DEVICE auto rows_within(int first) const {
    return SharedOperand<Element, kRows, kCount, false, Layout>{columns<kCount>(first).address};
  }

  /// Some columns, to be summed down. `first` is a multiple of 64.
  template <int kCount = kColumns>
  ATTNKIT_DEVICE auto columns(int first = 0) const {
    return SharedOperand<Element, kCount, kRows, true, Layout>{
        shared_address(this) + first * (Layout::kPanelBytes / kPanelColumns)};
  }

  /// Eight elements, from a column that is a multiple of 8.
  ATTNKIT_DEVICE uint4& chunk(int row, int column) {
    return *reinterpret_cast<uint4*>(reinterpret_cast<char*>(this) + Layout::offset(row, column));
  }

  /// Reads 16 x 16 elements as the right sides of two warp-level products, in (x, y) and (z, w).
  /// They sum along the rows, or down the columns if transposed.
  template <bool kTransposed>
  ATTNKIT_DEVICE uint4 load(int first_row, int first_column) const {
    const int lane = lane_index();
    const int row = kTransposed ? lane % 16 : lane % 8 + lane / 16 * 8;
    const int column = kTransposed ? lane / 16 * 8 : lane & 8;
    std::uint32_t blocks[4];
    ldmatrix<kTransposed>(
        blocks, const_cast<SharedTile*>(this)->chunk(first_row + row, first_column + column));
    return {blocks[0], blocks[1], blocks[2], blocks[3]};
  }

  /// Reads a warp's 16 rows.
  ATTNKIT_DEVICE RegisterOperand<Element, kColumns> load_rows(int first_row) {
    RegisterOperand<Element, kColumns> tile;
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      ldmatrix<false>(tile.template columns<16>(column).pairs,
                      chunk(first_row + lane_index() % 16, column + lane_index() / 16 * 8));
    }
    return tile;
  }

  /// Writes a warp's 16 rows.
  ATTNKIT_DEVICE void store(int first_row, const RegisterOperand<Element, kColumns>& tile) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const std::uint32_t* pairs = &tile.pairs[column / 4];
      const int offset =
          Layout::offset(first_row + lane_index() % 16, column + lane_index() / 16 * 8);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :
                   : "r"(shared_address(this) + offset), "r"(pairs[0]), "r"(pairs[1]),
                     "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    }
  }
};

}  // namespace attnkit::gpu::sm90
