// Matrix products of tiles, all through one register-blocked micro-kernel.
#pragma once

#include "cpu/simd/vector.h"

namespace attnkit::cpu::ATTNKIT_ISA {

/// The accumulators leave room for one row of B and one broadcast element of A.
inline constexpr int kBlockVectors = kRegisters / 8;
inline constexpr int kBlockHeight = 6;

enum class Update : std::uint8_t { kAssign, kAdd, kRescaleAndAdd };

/// C[i][j] is updated with the sum over k of A(i, k) * B[k][j]. A is only ever broadcast, so
/// reading it transposed costs nothing.
template <class T, bool kTransposeA>
struct Product {
  const Tile<T>& a;
  const Tile<T>& b;
  Tile<T>& c;
  Range height, depth;
  int width;
  Update update;
  const PerRow<T>* rescale = nullptr;

  void run() const {
    if (width > 0) columns_from<kBlockVectors>(0);
  }

 private:
  /// Covers the columns with the widest blocks that fit, then with narrower ones.
  template <int kVectors>
  ATTNKIT_INLINE void columns_from(int j) const {
    // Narrow blocks are taller, to have enough independent sums in flight.
    constexpr int kHeight = kVectors * kBlockHeight < 12 ? 8 : kBlockHeight;
    for (; j + (kVectors - 1) * kLanes<T> < width; j += kVectors * kLanes<T>) {
      rows_from<kHeight, kVectors>(height.begin, j);
    }
    if constexpr (kVectors > 1) columns_from<kVectors / 2>(j);
  }

  template <int kHeight, int kVectors>
  ATTNKIT_INLINE void rows_from(int i, int j) const {
    for (; i + kHeight <= height.end; i += kHeight) block<kHeight, kVectors>(i, j);
    if constexpr (kHeight > 1) rows_from<(kHeight > 4 ? 4 : kHeight / 2), kVectors>(i, j);
  }

  /// Sums start from zero and join C at the end, which keeps long reductions accurate.
  template <int kHeight, int kVectors>
  ATTNKIT_INLINE void block(int i, int j) const {
    Vec<T> sums[kHeight][kVectors] = {};
    const T* a_at = kTransposeA ? &a.at[depth.begin][i] : &a.at[i][depth.begin];
    const T* b_at = &b.at[depth.begin][j];
    constexpr int kDown = kTransposeA ? 1 : kTileSize, kAlong = kTransposeA ? kTileSize : 1;
#pragma GCC unroll 2
    for (int k = depth.size(); k > 0; --k, a_at += kAlong, b_at += kTileSize) {
      for_each_sum(sums, [&](Vec<T>& sum, int row, int column) {
        sum += a_at[row * kDown] * load(b_at + column);
      });
    }
    T* c_at = &c.at[i][j];
    const auto finish = [&](auto updated) {
      for_each_sum(sums, [&](Vec<T>& sum, int row, int column) {
        T* to = c_at + row * kTileSize + column;
        store(to, updated(sum, load(to), column));
      });
    };
    if (update == Update::kAssign) {
      finish([](Vec<T> sum, Vec<T> /*old*/, int /*column*/) { return sum; });
    } else if (update == Update::kAdd) {
      finish([](Vec<T> sum, Vec<T> old, int /*column*/) { return old + sum; });
    } else {
      const T* factors = &rescale->at[j];
      finish(
          [=](Vec<T> sum, Vec<T> old, int column) { return old * load(factors + column) + sum; });
    }
  }

  template <int kHeight, int kVectors, class Visit>
  static ATTNKIT_INLINE void for_each_sum(Vec<T> (&sums)[kHeight][kVectors], Visit visit) {
#pragma GCC unroll 8
    for (int row = 0; row < kHeight; ++row) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        visit(sums[row][vector], row, vector * kLanes<T>);
      }
    }
  }
};

/// How many of `dim` elements are in tile `part`.
ATTNKIT_INLINE int part_length(int dim, int part) {
  return min_of(dim - part * kTileSize, kTileSize);
}

template <class T>
void dot_keys(const Tile<T>* keys, const Tile<T>* columns, int dim, const Extent& extent,
              Tile<T>& scores) {
  for (int part = 0; part < tiles_for(dim); ++part) {
    Product<T, false>{.a = keys[part],
                      .b = columns[part],
                      .c = scores,
                      .height = extent.keys,
                      .depth = {0, part_length(dim, part)},
                      .width = extent.rows,
                      .update = part == 0 ? Update::kAssign : Update::kAdd}
        .run();
  }
}

template <class T>
void dot_columns(const Tile<T>* a, const Tile<T>* b, int dim, int rows, PerRow<T>& dots) {
  for (int row = 0; row < rows; row += kLanes<T>) {
    Vec<T> total{};
    for (int part = 0; part < tiles_for(dim); ++part) {
      Vec<T> sum{};
      for (int d = 0; d < part_length(dim, part); ++d) {
        sum += load(&a[part].at[d][row]) * load(&b[part].at[d][row]);
      }
      total += sum;
    }
    store(&dots.at[row], total);
  }
}

template <class T>
void sum_over_keys(const Tile<T>& weights, const Tile<T>* values, int dim, const Extent& extent,
                   const PerRow<T>* rescale, Tile<T>* columns) {
  for (int part = 0; part < tiles_for(dim); ++part) {
    Product<T, true>{.a = values[part],
                     .b = weights,
                     .c = columns[part],
                     .height = {0, part_length(dim, part)},
                     .depth = extent.keys,
                     .width = extent.rows,
                     .update = rescale != nullptr ? Update::kRescaleAndAdd : Update::kAdd,
                     .rescale = rescale}
        .run();
  }
}

template <class T>
void sum_over_rows(const Tile<T>& weights, const Tile<T>* rows, int dim, const Extent& extent,
                   Tile<T>* sums) {
  for (int part = 0; part < tiles_for(dim); ++part) {
    Product<T, false>{.a = weights,
                      .b = rows[part],
                      .c = sums[part],
                      .height = extent.keys,
                      .depth = {0, extent.rows},
                      .width = part_length(dim, part),
                      .update = Update::kAdd}
        .run();
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
