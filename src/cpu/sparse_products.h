// Products that leave out the terms whose weight is 0. In the usual ones, 0 times a hidden NaN or
// infinity is NaN. These take several times as long, so they only repeat work that went so.
#pragma once

#include <algorithm>

#include "cpu/tile_sets.h"

namespace attnkit::cpu {

/// Which products a task takes for the tiles in which some score is hidden.
enum class Products : std::uint8_t { kUsual, kSparse };

/// Terms are read from the caller's arrays. Only the constructor allocates.
template <class T>
class SparseProducts {
 public:
  SparseProducts(const TileKernels<T>& kernels, int max_dim)
      : kernels_(kernels), scratch_(1, kTileSize + max_dim) {}

  /// sums[row] += sum of weights[key][row] * values_of(row)[key]
  template <class ValuesOf>
  void sum_over_keys(const Tile<T>& weights, const Extent& extent, ValuesOf values_of,
                     const Vectors<T>& sums) const {
    for (int row = 0; row < extent.rows; ++row) {
      const auto weight_of = [&](int key) { return weights.at[key][row]; };
      add_terms(values_of(row), extent.keys, weight_of, sums, row);
    }
  }

  /// sums[key] += sum of weights[key][row] * rows[row]
  void sum_over_rows(const Tile<T>& weights, const Extent& extent, const ArrayRows& rows,
                     const Vectors<T>& sums) const {
    for (int key = extent.keys.begin; key < extent.keys.end; ++key) {
      const auto weight_of = [&](int row) { return weights.at[key][row]; };
      add_terms(rows, {0, extent.rows}, weight_of, sums, key);
    }
  }

 private:
  /// The product that reads in place takes any list of terms, so it makes each sum as one query's.
  template <class WeightOf>
  void add_terms(const ArrayRows& terms, Range range, WeightOf weight_of, const Vectors<T>& sums,
                 int target) const {
    Tile<T>& weights = *scratch_[0];
    CellInPlace listed{};
    for (int at = range.begin; at < range.end; ++at) {
      if (weight_of(at) == 0 || terms.starts[at] == nullptr) continue;
      weights.at[at][0] = weight_of(at);
      listed.keys[listed.count] = static_cast<std::uint8_t>(at);
      listed.starts[listed.count++] = terms.starts[at];
    }
    if (listed.count == 0) return;
    std::fill(listed.starts + listed.count, std::end(listed.starts), listed.starts[0]);
    listed.dtype = terms.dtype;
    listed.length = terms.length;
    listed.step = terms.step;
    listed.heads = listed.rows_per_head = 1;

    const Vectors<T> sum{scratch_[0] + 1, 1, sums.dim, Lying::kAsRows};
    for (int part = 0; part < sum.parts(); ++part) std::ranges::fill(sum.tiles[part].at[0], 0);
    kernels_.sum_over_keys_in_place(weights, listed, sum.tiles);
    for (int d = 0; d < sums.dim; ++d) sums.at(target, d) += sum.at(0, d);
  }

  const TileKernels<T>& kernels_;
  TileSets<T> scratch_;  ///< one sum's weights, then that sum
};

}  // namespace attnkit::cpu
