// What one tile adds to the gradients. Its probabilities are recomputed from lse.
//
//   dP = dO V^T    dS = P * (dP - delta)    dV += P^T dO    dK += dS^T Q    dQ += dS K
//
// where delta = dO . O - d_lse for each row.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/backward_call.h"
#include "cpu/tile_products.h"

namespace attnkit::cpu {

/// Where one tile's gradients are summed.
template <class T>
struct TileSums {
  Vectors<T> dq, dk, dv;
};

/// One worker's. Only the constructor allocates.
template <class T>
class GradientTerms {
 public:
  static constexpr Pass kPass = Pass::kBackward;
  static constexpr int kProducts = 5;
  /// How many sets of tiles a panel keeps in use, as wide as the queries and as the values.
  static constexpr int kQuerySets = 3, kValueSets = 2;

  struct Rows {
    PanelNormalisers<T> normalisers;
    PerRow<T> delta;
  };

  GradientTerms(const BackwardCall<T>& call, int max_panels)
      : GradientTerms(call, max_panels, call.kernels) {}

  GradientTerms(const BackwardCall<T>& call, int max_panels, const CallKernels<T>& kernels)
      : call_(call),
        kernels_(kernels),
        rows_(max_panels),
        q_rows_(max_panels, call.problem.qk_dim()),
        d_out_rows_(max_panels, call.problem.v_dim()),
        d_out_columns_(max_panels, call.problem.v_dim()),
        scratch_(1, call.problem.v_dim()),
        sparse_(call.kernels, std::max(call.problem.qk_dim(), call.problem.v_dim())) {}

  void load_panel(int at, const Panel& panel) {
    const BackwardArrays& arrays = call_.arrays;
    auto& [normalisers, delta] = rows_[at];
    normalisers.load(call_.normalisers, panel);
    const AttentionKernels<T>& attention = kernels_.of(*panel.unit);
    const ArrayRows d_out = normalisers.rows_in(arrays.d_out, panel);
    attention.load_summed(normalisers.rows_in(call_.problem.q, panel), q_rows_[at]);
    attention.load_summed(d_out, d_out_rows_[at]);
    attention.load_dotted(d_out, 1, d_out_columns_[at]);
    dot_with_d_out(at, panel, arrays.out, delta);
    for (int row = 0; arrays.d_lse && row < panel.rows; ++row) {
      if (!normalisers.is_empty(row))
        delta.at[row] -= read_at<T>(*arrays.d_lse, panel.index_of(row));
    }
  }

  /// The row's part of its sink's gradient.
  [[nodiscard]] T sink_term(int at, const Panel& panel, int row) const {
    return -rows_[at].normalisers.sink_weight(call_.problem, panel, row) * rows_[at].delta.at[row];
  }

  void add(const ScoreWalk<T>& walk, const ScoreTile<T>& tile, const TileSums<T>& sums,
           Products kind) {
    const TileProducts<T> products = products_of(walk, tile, kind);
    Tile<T>& d_scores = differentiate(products);
    add_to_bias(products, d_scores);
    pull_back(tile, d_scores);
    add_to_dv(products, tile.scores, sums);
    add_to_dq_dk(products, d_scores, sums);
  }

  // The steps, which the second derivatives take too.

  [[nodiscard]] const Rows& rows(int at) const { return rows_[at]; }

  [[nodiscard]] TileProducts<T> products_of(const ScoreWalk<T>& walk, const ScoreTile<T>& tile,
                                            Products kind) const {
    return {kernels_, sparse_, walk, tile, kind};
  }

  /// dots[row] = array[row] . d_out[row], rounded as `weight_gradients` rounds.
  void dot_with_d_out(int at, const Panel& panel, const TensorView& array, PerRow<T>& dots) {
    kernels_.of(*panel.unit)
        .dot_own_rows(panel.rows_in(array), d_out_columns_[at], scratch_[0], dots);
  }

  /// dP for these `values`, through the dropout.
  void weight_gradients(const TileProducts<T>& products, const Tile<T>* values,
                        Tile<T>& gradients) const {
    const ScoreTile<T>& tile = products.tile;
    products.attention().dot_keys(values, d_out_columns_[tile.panel], call_.problem.v_dim(),
                                  tile.extent, gradients);
    if (tile.dropout) kernels_.multiply(gradients, tile.extent, *tile.dropout);
  }

  /// Turns the tile's scores into probabilities, and returns dS.
  Tile<T>& differentiate(const TileProducts<T>& products) {
    const ScoreTile<T>& tile = products.tile;
    const auto& [normalisers, delta] = rows_[tile.panel];
    Tile<T>& d_scores = *scratch_[0];
    weight_gradients(products, tile.values, d_scores);
    const T scale = normalisers.remove_max(kernels_, tile.scores, tile.scale, tile.extent);
    products.attention().softmax_backward(tile.scores, scale, d_scores, tile.extent,
                                          normalisers.rest(), delta);
    return d_scores;
  }

  /// Other tasks add to the bias too, so the first attempt has to be right, and the only one.
  void add_to_bias(const TileProducts<T>& products, Tile<T>& d_scores) const {
    if (!call_.bias_sums || products.kind != Products::kUsual) return;
    const ScoreTile<T>& tile = products.tile;
    if (tile.visible) kernels_.hide(d_scores, tile.extent, *tile.visible, 0);
    const auto [keys, rows] = tile.extent;
    const ArrayRows targets = products.panel().scores_in(*call_.bias_sums, 0, 0);
    for (int row = 0; row < rows; ++row) {
      T* target = reinterpret_cast<T*>(targets.starts[row]);
      for (int key = keys.begin; key < keys.end; ++key) {
        target[tile.list[key] * targets.step] += d_scores.at[key][row];
      }
    }
  }

  /// Turns the gradients of the scores into those of q . k, but for `final_scale`.
  void pull_back(const ScoreTile<T>& tile, Tile<T>& d_scores) const {
    if (tile.cap_slopes) kernels_.multiply(d_scores, tile.extent, *tile.cap_slopes);
    if (adds_dv_to_dk_) kernels_.scale(d_scores, tile.extent, static_cast<T>(call_.problem.scale));
  }

  void add_to_dv(const TileProducts<T>& products, Tile<T>& weights, const TileSums<T>& sums) const {
    const ScoreTile<T>& tile = products.tile;
    if (tile.dropout) kernels_.multiply(weights, tile.extent, *tile.dropout);
    products.sum_over_rows(weights, d_out_rows_[tile.panel], call_.arrays.d_out, sums.dv);
  }

  void add_to_dq_dk(const TileProducts<T>& products, Tile<T>& d_dots,
                    const TileSums<T>& sums) const {
    products.sum_over_rows(d_dots, q_rows_[products.tile.panel], call_.problem.q, sums.dk);
    products.sum_over_keys(d_dots, products.tile.keys, call_.source.k, sums.dq);
  }

 private:
  const BackwardCall<T>& call_;
  CallKernels<T> kernels_;
  bool adds_dv_to_dk_ = call_.arrays.adds_dv_to_dk();
  std::vector<Rows> rows_;
  TileSets<T> q_rows_, d_out_rows_, d_out_columns_;
  TileSets<T> scratch_;
  SparseProducts<T> sparse_;
};

}  // namespace attnkit::cpu
