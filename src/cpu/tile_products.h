// The products by which the derivatives add one tile's weighted terms to their sums.
#pragma once

#include "cpu/score_walk.h"
#include "cpu/sparse_products.h"

namespace attnkit::cpu {

/// Terms come twice: `loaded` in tiles for the usual products, and as an `array` for sparse ones.
template <class T>
struct TileProducts {
  const CallKernels<T>& kernels;  ///< that loaded the terms
  const SparseProducts<T>& sparse;
  const ScoreWalk<T>& walk;
  const ScoreTile<T>& tile;
  Products kind;

  /// sums[row] += sum of weights[key][row] * terms[key]
  void sum_over_keys(Tile<T>& weights, const Tile<T>* loaded, const KeyArray& array,
                     const Vectors<T>& sums) const {
    static const PerRow<T> kOnes = for_every_row(T{1});
    if (!is_sparse()) {
      return attention().sum_over_keys(weights, loaded, sums.dim, tile.extent, kOnes, sums.tiles);
    }
    const ArrayRows terms = walk.rows_in(array, panel().unit->kv_head);
    kernels.hide(weights, tile.extent, *tile.visible, 0);
    sparse.sum_over_keys(
        weights, tile.extent, [&](int /*row*/) -> auto& { return terms; }, sums);
  }

  /// sums[key] += sum of weights[key][row] * terms[row]
  void sum_over_rows(Tile<T>& weights, const Tile<T>* loaded, const TensorView& array,
                     const Vectors<T>& sums) const {
    if (!is_sparse()) {
      return attention().sum_over_rows(weights, loaded, sums.dim, tile.extent, sums.tiles);
    }
    kernels.hide(weights, tile.extent, *tile.visible, 0);
    sparse.sum_over_rows(weights, tile.extent, panel().rows_in(array), sums);
  }

  [[nodiscard]] const Panel& panel() const { return walk.panel(tile.panel); }
  [[nodiscard]] const AttentionKernels<T>& attention() const { return kernels.of(*panel().unit); }
  [[nodiscard]] bool is_sparse() const { return kind == Products::kSparse && tile.visible; }
};

}  // namespace attnkit::cpu
