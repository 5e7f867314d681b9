// Tiles of 16-bit elements in shared memory, laid out as TMA writes them and wgmma reads them.
#pragma once

#include "cuda/ptx/instructions.cuh"
#include "cuda/sm90/tile/swizzle.h"

namespace attnkit::gpu::sm90 {

ATTNKIT_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

template <bool kTransposed>
ATTNKIT_DEVICE void stmatrix(std::uint32_t address, const std::uint32_t* blocks) {
#define ATTNKIT_STMATRIX(modifier)                                                            \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 [%0], {%1, %2, %3, %4};" \
               :                                                                              \
               : "r"(address), "r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]), "r"(blocks[3]) \
               : "memory")
  if constexpr (kTransposed) {
    ATTNKIT_STMATRIX(".trans");
  } else {
    ATTNKIT_STMATRIX("");
  }
#undef ATTNKIT_STMATRIX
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

/// Its last panel may be wider than the columns that products use.
template <class Element, int kRows, int kColumns>
struct alignas(kSwizzleBytes) SharedTile {
  using Layout = SwizzledLayout<kRows>;
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static_assert(sizeof(Element) == 2 && kColumns % 16 == 0);

  Element panels[kPanels][kRows * kPanelColumns];

  /// Some rows, to be summed along. `first` is a multiple of 8.
  template <int kCount = kRows>
  ATTNKIT_DEVICE auto rows(int first = 0) const {
    return SharedOperand<Element, kCount, kColumns, false, Layout>{shared_address(this) +
                                                                   first * kPanelRowBytes};
  }

  /// All rows, to be summed along some columns, which start a panel or lie within one.
  template <int kCount>
  ATTNKIT_DEVICE auto rows_within(int first) const {
    return SharedOperand<Element, kRows, kCount, false, Layout>{shared_address(this) +
                                                                Layout::offset(0, first)};
  }

  /// Some columns, to be summed down. `first` is a multiple of 64.
  template <int kCount = kColumns>
  ATTNKIT_DEVICE auto columns(int first = 0) const {
    return SharedOperand<Element, kCount, kRows, true, Layout>{
        shared_address(this) + first * (Layout::kPanelBytes / kPanelColumns)};
  }

  /// The same for the `kDepth` rows from `first_row` on.
  template <int kCount, int kDepth>
  ATTNKIT_DEVICE auto columns_within(int first, int first_row) const {
    return SharedOperand<Element, kCount, kDepth, true, Layout>{columns(first).address +
                                                                first_row * kPanelRowBytes};
  }

  /// Some whole panels, as a tile of their own.
  template <int kCount>
  ATTNKIT_DEVICE SharedTile<Element, kRows, kCount>& part(int first_column) {
    return reinterpret_cast<SharedTile<Element, kRows, kCount>&>(
        panels[first_column / kPanelColumns]);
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

  /// Reads a warp's 16 rows, from `first_column` on.
  template <int kCount = kColumns>
  ATTNKIT_DEVICE auto load_rows(int first_row, int first_column = 0) const {
    return load_blocks<false, kCount>(first_row, first_column);
  }

  /// Reads 16 columns as a warp's rows, from `first_row` on.
  template <int kCount = kRows>
  ATTNKIT_DEVICE auto load_columns(int first_column, int first_row = 0) const {
    return load_blocks<true, kCount>(first_row, first_column);
  }

  /// Writes a warp's 16 rows.
  template <int kCount>
  ATTNKIT_DEVICE void store(int first_row, const RegisterOperand<Element, kCount>& tile,
                            int first_column = 0) {
    store_blocks<false>(first_row, first_column, tile);
  }

  ATTNKIT_DEVICE void store_columns(int first_column, const RegisterOperand<Element, kRows>& tile) {
    store_blocks<true>(0, first_column, tile);
  }

 private:
  /// Calls `visit(along, offset)` for the 16 x 16 blocks along a warp's rows. A lane names the 8
  /// elements at `offset` for ldmatrix or stmatrix. `column` is a multiple of 64 or of `kCount`.
  template <bool kTransposed, int kCount, class Visit>
  ATTNKIT_DEVICE static void for_each_block(int row, int column, Visit visit) {
    const int lane = lane_index();
    const int first = kTransposed
                          ? Layout::offset(row + lane % 8 + lane / 16 * 8, column + (lane & 8))
                          : Layout::offset(row + lane % 16, column + lane / 16 * 8);
#pragma unroll
    for (int along = 0; along < kCount; along += 16) {
      visit(along, kTransposed ? first + along * kPanelRowBytes
                               : (first ^ along % kPanelColumns * 2) +
                                     along / kPanelColumns * Layout::kPanelBytes);
    }
  }

  template <bool kTransposed, int kCount>
  ATTNKIT_DEVICE RegisterOperand<Element, kCount> load_blocks(int row, int column) const {
    RegisterOperand<Element, kCount> tile;
    for_each_block<kTransposed, kCount>(row, column, [&](int along, int offset) {
      ldmatrix<kTransposed>(
          tile.template columns<16>(along).pairs,
          *reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(this) + offset));
    });
    return tile;
  }

  template <bool kTransposed, int kCount>
  ATTNKIT_DEVICE void store_blocks(int row, int column,
                                   const RegisterOperand<Element, kCount>& tile) {
    for_each_block<kTransposed, kCount>(row, column, [&](int along, int offset) {
      stmatrix<kTransposed>(shared_address(this) + offset, &tile.pairs[along / 4]);
    });
  }
};

}  // namespace attnkit::gpu::sm90
