// One task of the forward-mode derivative, in one pass over its tiles. A prime marks a tangent.
//
//   lse' = sum of P * S' + the sink's weight * sink'    O' = ((P * S') V - lse' * O) + P V'
//
// The two products have sums of their own. Where one key has all the weight, the bracket is then
// exactly 0, however large S' is.
#pragma once

#include <vector>

#include "cpu/long_sums.h"
#include "cpu/normalisers.h"
#include "cpu/score_tangents.h"
#include "cpu/tile_products.h"

namespace attnkit::cpu {

/// What all the tasks of a call read and write.
template <class T>
struct JvpCall {
  const AttentionProblem& problem;
  const JvpArrays& arrays;
  const KeySource& source;
  const MaskProgram& mask;
  const CallKernels<T>& kernels;
  const Normalisers<T>& normalisers;
};

/// The tangents of a block's results, or one key strip's part of them: the parts add up.
template <class T>
struct BlockTangents {
  BlockTangents(int panels, int v_dim) : out(panels, v_dim), lse(panels) {}

  TileSets<T> out;  ///< as columns
  std::vector<PerRow<double>> lse;
};

/// Only the constructor allocates.
template <class T>
class JvpWorker {
 public:
  JvpWorker(const JvpCall<T>& call, int max_panels)
      : walk_(call.problem, call.source, call.mask, call.kernels, Pass::kJvp, max_panels),
        call_(call),
        tangents_(call.arrays.tangents),
        kernels_(call.kernels.without_matrix_unit()),
        score_tangents_(call.problem, tangents_, call.kernels, Pass::kJvp, max_panels),
        normalisers_(max_panels),
        by_scores_(call, max_panels),
        by_values_(call, max_panels),
        sparse_(call.kernels, call.problem.v_dim()) {}

  void run(const ForwardTask& task, BlockTangents<T>& results) {
    const TaskScope scope(call_.kernels.of(*task.block.unit));
    if (!attempt(task, results, Products::kUsual)) attempt(task, results, Products::kSparse);
  }

 private:
  /// One product's sums for each panel.
  class Sums {
   public:
    Sums(const JvpCall<T>& call, int max_panels)
        : running_(max_panels, call.problem.v_dim()),
          totals_(call.kernels, call.problem.q.dtype, max_panels, call.problem.v_dim()) {}

    void start(const RowBlock& block) {
      totals_.start(*block.unit);
      running_.clear(0, block.panels);
    }

    /// Where the panel's next tile is added.
    Vectors<T> next(int at, int rows) {
      const Vectors<T> sums = running_.vectors(at, rows, Lying::kAsColumns);
      if (totals_.is_due(at)) totals_.settle(at, sums);
      return sums;
    }

    Vectors<T> finish(int at, int rows) {
      const Vectors<T> sums = running_.vectors(at, rows, Lying::kAsColumns);
      totals_.finish(at, sums);
      return sums;
    }

   private:
    TileSets<T> running_;
    LongSums<T> totals_;
  };

  /// Returns false if a NaN or an infinity may have crossed the mask.
  bool attempt(const ForwardTask& task, BlockTangents<T>& results, Products kind) {
    const auto& [block, keys] = task;
    walk_.start(block);
    by_scores_.start(block);
    by_values_.start(block);
    for (int at = 0; at < block.panels; ++at) {
      normalisers_[at].load(call_.normalisers, walk_.panel(at));
      score_tangents_.load_panel(at, walk_.panel(at));
      results.lse[at] = keys.index == 0 ? sink_shares(at) : PerRow<double>{};
    }
    if (tangents_.move_scores() || tangents_.v) {
      walk_.for_each_tile(keys, [&](const ScoreTile<T>& tile) {
        add(score_tangents_.of(walk_, tile), kind, results.lse[tile.panel]);
      });
    }
    bool tainted = false;
    for (int at = 0; at < block.panels; ++at) {
      const Vectors<T> t_out = results.out.vectors(at, walk_.panel(at).rows, Lying::kAsColumns);
      finish(at, t_out, results.lse[at]);
      tainted |= walk_.has_hidden_scores(at) && !t_out.are_finite(kernels_);
    }
    return !tainted;
  }

  [[nodiscard]] PerRow<double> sink_shares(int at) const {
    const Panel& panel = walk_.panel(at);
    PerRow<double> shares{};
    for (int row = 0; tangents_.sinks && row < panel.rows; ++row) {
      shares.at[row] = normalisers_[at].sink_weight(call_.problem, panel, row) *
                       read_at<T>(*tangents_.sinks, {panel.head(row)});
    }
    return shares;
  }

  void add(const TangentTile<T>& tile, Products kind, PerRow<double>& t_lse) {
    const TileProducts<T> products{kernels_, sparse_, walk_, tile, kind};
    const PanelNormalisers<T>& normalisers = normalisers_[tile.panel];
    const Extent& extent = tile.extent;
    normalisers.remove_max(kernels_, tile.scores, tile.scale, extent);
    kernels_.exponentiate(tile.scores, extent, normalisers.rest());
    if (tile.t_scores) {
      kernels_.multiply(*tile.t_scores, extent, tile.scores);
      kernels_.add_up_keys(*tile.t_scores, extent, t_lse);
      if (tile.dropout) kernels_.multiply(*tile.t_scores, extent, *tile.dropout);
      products.sum_over_keys(*tile.t_scores, tile.values, call_.source.v,
                             by_scores_.next(tile.panel, extent.rows));
    }
    if (tile.t_values) {
      if (tile.dropout) kernels_.multiply(tile.scores, extent, *tile.dropout);
      products.sum_over_keys(tile.scores, tile.t_values, score_tangents_.t_cell().v(),
                             by_values_.next(tile.panel, extent.rows));
    }
  }

  void finish(int at, const Vectors<T>& t_out, PerRow<double>& t_lse) {
    const Panel& panel = walk_.panel(at);
    PerRow<T> factors{};
    for (int row = 0; row < panel.rows; ++row) factors.at[row] = static_cast<T>(-t_lse.at[row]);
    kernels_.load_columns(panel.rows_in(call_.arrays.results.out), 1, t_out.tiles);
    t_out.scale(kernels_, factors);
    t_out.add(kernels_, by_scores_.finish(at, panel.rows));
    t_out.add(kernels_, by_values_.finish(at, panel.rows));
    for (int row = 0; row < panel.rows; ++row) {
      if (!normalisers_[at].is_empty(row)) continue;
      t_lse.at[row] = 0;
      for (int d = 0; d < t_out.dim; ++d) t_out.at(row, d) = 0;
    }
  }

  ScoreWalk<T> walk_;
  const JvpCall<T>& call_;
  const Tangents& tangents_;
  CallKernels<T> kernels_;
  ScoreTangents<T> score_tangents_;
  std::vector<PanelNormalisers<T>> normalisers_;
  Sums by_scores_, by_values_;
  SparseProducts<T> sparse_;
};

}  // namespace attnkit::cpu
