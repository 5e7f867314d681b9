// Matrix products of tiles, all through one register-blocked micro-kernel.
#pragma once

#include "cpu/simd/vector.h"

namespace attnkit::cpu::ATTNKIT_ISA {

/// The sums leave room for one row of B and one broadcast element of A.
inline constexpr int kBlockSums = kRegisters * 3 / 4;
inline constexpr int kBlockVectors = kRegisters / 8;

/// Rescaling takes a factor for each column of C, or for each row.
enum class Update : std::uint8_t { kAssign, kAdd, kRescaleAndAdd, kRescaleRowsAndAdd };
enum class Read : std::uint8_t { kAsStored, kTransposed };

ATTNKIT_INLINE void prefetch_some(Lookahead& ahead) {
  constexpr int kBytesAtOnce = 16 * kVectorBytes;
  if (ahead.fetched == ahead.count) return;
  Lookahead::Rows& rows = ahead.arrays[ahead.fetched];
  for (int bytes = 0; bytes < kBytesAtOnce && rows.count > 0; bytes += rows.bytes) {
    for (int at = 0; at < rows.bytes; at += kLineBytes) prefetch_line(rows.first + at);
    if (--rows.count > 0) rows.first += rows.step;
  }
  if (rows.count == 0) ++ahead.fetched;
}

/// C[i][j] is updated with the sum over k of A(i, k) * B[k][j]. A is only ever broadcast, so
/// reading it transposed costs nothing.
template <class T, Update kUpdate, Read kReadA = Read::kAsStored, bool kLooksAhead = false>
struct Product {
  const Tile<T>& a;
  const Tile<T>& b;
  Tile<T>& c;
  Range height, depth, width;
  const PerRow<T>* rescale = nullptr;
  Lookahead* ahead = nullptr;

  void run() const { columns_from<kBlockVectors>(width.begin); }

 private:
  static constexpr bool kTransposeA = kReadA == Read::kTransposed;

  /// Covers the columns with the widest blocks that fit, then with narrower ones.
  template <int kVectors>
  ATTNKIT_INLINE void columns_from(int j) const {
    // Narrow blocks are taller, to have enough independent sums in flight.
    constexpr int kHeight = kVectors == 1 ? kRegisters / 2 : kBlockSums / kVectors;
    for (; j + (kVectors - 1) * kLanes<T> < width.end; j += kVectors * kLanes<T>) {
      rows_from<kHeight, kVectors>(height.begin, j);
    }
    if constexpr (kVectors > 1) columns_from<kVectors / 2>(j);
  }

  template <int kHeight, int kVectors>
  ATTNKIT_INLINE void rows_from(int i, int j) const {
    // Fewer than 8 sums would wait for each other, so 8 rows are taken as 4 and 4.
    const bool saves_a_block = kHeight == 6 && kVectors < 4 && (height.end - i) % 6 == 2;
    for (; i + kHeight * (1 + saves_a_block) <= height.end; i += kHeight)
      block<kHeight, kVectors>(i, j);
    if constexpr (kHeight > 1)
      rows_from<(kHeight % 3 == 0 ? kHeight / 3 * 2 : kHeight / 2), kVectors>(i, j);
  }

  /// Sums start from zero and join C at the end, which keeps long reductions accurate.
  template <int kHeight, int kVectors>
  ATTNKIT_INLINE void block(int i, int j) const {
    if constexpr (kLooksAhead) prefetch_some(*ahead);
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
    const T* factors = kUpdate == Update::kRescaleAndAdd ? &rescale->at[j] : nullptr;
    for_each_sum(sums, [&](Vec<T>& sum, int row, int column) {
      T* to = c_at + row * kTileSize + column;
      if constexpr (kUpdate == Update::kAdd) sum += load(to);
      if constexpr (kUpdate == Update::kRescaleAndAdd) sum += load(to) * load(factors + column);
      if constexpr (kUpdate == Update::kRescaleRowsAndAdd) sum += load(to) * rescale->at[i + row];
      store(to, sum);
    });
  }

  template <int kHeight, int kVectors, class Visit>
  static ATTNKIT_INLINE void for_each_sum(Vec<T> (&sums)[kHeight][kVectors], Visit visit) {
#pragma GCC unroll 16
    for (int row = 0; row < kHeight; ++row) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        visit(sums[row][vector], row, vector * kLanes<T>);
      }
    }
  }
};

/// The places that `dim` elements take up in their tile number `part`.
ATTNKIT_INLINE Range part_of(int dim, int part) {
  return {0, min_of(dim - part * kTileSize, kTileSize)};
}

template <class T>
ATTNKIT_INLINE void dot_keys_within(const Tile<T>* keys, const Tile<T>* columns, int dim,
                                    Range height, Range width, Tile<T>& scores) {
  Product<T, Update::kAssign>{keys[0], columns[0], scores, height, part_of(dim, 0), width}.run();
  for (int part = 1; part < tiles_for(dim); ++part) {
    const Range depth = part_of(dim, part);
    Product<T, Update::kAdd>{keys[part], columns[part], scores, height, depth, width}.run();
  }
}

template <class T>
void dot_keys(const Tile<T>* keys, const Tile<T>* columns, int dim, const Extent& extent,
              Tile<T>& scores) {
  dot_keys_within(keys, columns, dim, extent.keys, {0, extent.rows}, scores);
}

template <class T>
void dot_columns(const Tile<T>* a, const Tile<T>* b, int dim, int rows, PerRow<T>& dots) {
  for (int row = 0; row < rows; row += kLanes<T>) {
    Vec<T> total{};
    for (int part = 0; part < tiles_for(dim); ++part) {
      Vec<T> sum{};
      for (int d = 0; d < part_of(dim, part).end; ++d) {
        sum += load(&a[part].at[d][row]) * load(&b[part].at[d][row]);
      }
      total += sum;
    }
    store(&dots.at[row], total);
  }
}

template <class T>
ATTNKIT_INLINE void sum_over_keys_within(const Tile<T>& weights, const Tile<T>* values, int dim,
                                         Range depth, Range width, const PerRow<T>& rescale,
                                         Tile<T>* columns) {
  using Weighting = Product<T, Update::kRescaleAndAdd, Read::kTransposed>;
  for (int part = 0; part < tiles_for(dim); ++part) {
    const Range height = part_of(dim, part);
    Weighting{values[part], weights, columns[part], height, depth, width, &rescale}.run();
  }
}

template <class T>
void sum_over_keys(const Tile<T>& weights, const Tile<T>* values, int dim, const Extent& extent,
                   const PerRow<T>& rescale, Tile<T>* columns) {
  sum_over_keys_within(weights, values, dim, extent.keys, {0, extent.rows}, rescale, columns);
}

template <class T>
void sum_over_rows(const Tile<T>& weights, const Tile<T>* rows, int dim, const Extent& extent,
                   Tile<T>* sums) {
  const Range height = extent.keys, depth{0, extent.rows};
  for (int part = 0; part < tiles_for(dim); ++part) {
    const Range width = part_of(dim, part);
    Product<T, Update::kAdd>{weights, rows[part], sums[part], height, depth, width}.run();
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
