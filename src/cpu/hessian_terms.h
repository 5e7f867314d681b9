// What one tile adds to the derivatives of the gradients: each line of gradient_terms.h,
// differentiated with dO and d_lse held fixed. A prime marks a tangent.
//
//   P' = P * (S' - lse')    dS' = dS * (S' - lse') + P * (dO V'^T - delta')    delta' = dO . O'
//   dV' += P'^T dO    dK' += dS'^T Q + dS^T Q'    dQ' += dS' K + dS K'
#pragma once

#include <vector>

#include "cpu/gradient_terms.h"
#include "cpu/score_tangents.h"

namespace attnkit::cpu {

/// One worker's. Only the constructor allocates.
template <class T>
class HessianTerms {
 public:
  static constexpr Pass kPass = Pass::kHvp;
  static constexpr int kProducts = 10, kQuerySets = 6, kValueSets = 2;

  HessianTerms(const BackwardCall<T>& call, int max_panels)
      : problem_(call.problem),
        tangents_(*call.tangents),
        kernels_(call.kernels),
        gradients_(call, max_panels, call.kernels.without_matrix_unit()),
        score_tangents_(problem_, tangents_, kernels_, kPass, max_panels),
        rows_(max_panels),
        t_q_rows_(tangents_.q ? max_panels : 0, problem_.qk_dim()),
        work_(allocate<WorkTiles>(1)) {}

  void load_panel(int at, const Panel& panel) {
    gradients_.load_panel(at, panel);
    score_tangents_.load_panel(at, panel);
    const PanelNormalisers<T>& normalisers = gradients_.rows(at).normalisers;
    if (tangents_.q) kernels_.load_rows(normalisers.rows_in(*tangents_.q, panel), 1, t_q_rows_[at]);
    auto& [t_lse, t_delta] = rows_[at];
    gradients_.dot_with_d_out(at, panel, tangents_.out, t_delta);
    t_lse = {};
    for (int row = 0; row < panel.rows; ++row) {
      t_lse.at[row] = read_at<T>(tangents_.lse, panel.index_of(row));
    }
  }

  [[nodiscard]] T sink_term(int at, const Panel& panel, int row) const {
    const auto& [normalisers, delta] = gradients_.rows(at);
    const auto& [t_lse, t_delta] = rows_[at];
    const T t_sink = tangents_.sinks ? read_at<T>(*tangents_.sinks, {panel.head(row)}) : 0;
    return -normalisers.sink_weight(problem_, panel, row) *
           ((t_sink - t_lse.at[row]) * delta.at[row] + t_delta.at[row]);
  }

  void add(const ScoreWalk<T>& walk, const ScoreTile<T>& scored, const TileSums<T>& sums,
           Products kind) {
    const TangentTile<T> tile = score_tangents_.of(walk, scored);
    const TileProducts<T> products = gradients_.products_of(walk, tile, kind);
    const Extent& extent = tile.extent;
    const auto& [t_lse, t_delta] = rows_[tile.panel];
    Tile<T>& d_scores = gradients_.differentiate(products);

    Tile<T>& t_d_scores = work_[0].t_d_scores;
    if (tile.t_values) {
      gradients_.weight_gradients(products, tile.t_values, t_d_scores);
    } else {
      t_d_scores = {};
    }
    kernels_.lower(t_d_scores, extent, t_delta);
    kernels_.multiply(t_d_scores, extent, tile.scores);
    if (tile.t_scores || tangents_.sinks) {
      Tile<T>& centred = tile.t_scores ? *tile.t_scores : work_[0].zeros = {};
      kernels_.lower(centred, extent, t_lse);
      kernels_.add_products(t_d_scores, extent, d_scores, centred);
      kernels_.multiply(tile.scores, extent, centred);
      gradients_.add_to_dv(products, tile.scores, sums);
    }
    gradients_.add_to_bias(products, t_d_scores);

    gradients_.pull_back(tile, t_d_scores);
    gradients_.pull_back(tile, d_scores);
    if (tile.t_dots) {
      kernels_.multiply(*tile.cap_bends, extent, d_scores);
      kernels_.add_products(t_d_scores, extent, *tile.cap_bends, *tile.t_dots);
    }
    gradients_.add_to_dq_dk(products, t_d_scores, sums);
    if (tangents_.q) products.sum_over_rows(d_scores, t_q_rows_[tile.panel], *tangents_.q, sums.dk);
    if (tangents_.k) {
      products.sum_over_keys(d_scores, tile.t_keys, score_tangents_.t_cell().k(), sums.dq);
    }
  }

 private:
  struct Rows {
    PerRow<T> t_lse, t_delta;
  };

  struct WorkTiles {
    Tile<T> t_d_scores, zeros;
  };

  const AttentionProblem& problem_;
  const Tangents& tangents_;
  const TileKernels<T>& kernels_;
  GradientTerms<T> gradients_;
  ScoreTangents<T> score_tangents_;
  std::vector<Rows> rows_;
  TileSets<T> t_q_rows_;
  Buffer<WorkTiles> work_;
};

}  // namespace attnkit::cpu
