// The forward pass of one task: an online softmax over a block's visible tiles.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>
#include <vector>

#include "cpu/long_sums.h"
#include "cpu/lse.h"
#include "cpu/score_walk.h"
#include "cpu/sparse_products.h"

namespace attnkit::cpu {

template <class T>
class ForwardWorker {
 public:
  ForwardWorker(const AttentionProblem& problem, const KeySource& source, const MaskProgram& mask,
                const CallKernels<T>& kernels, int max_panels)
      : walk_(problem, source, mask, kernels, Pass::kForward, max_panels),
        problem_(problem),
        values_(source.v),
        kernels_(kernels),
        softmax_(max_panels),
        out_(max_panels, problem.v_dim()),
        long_sums_(kernels, problem.q.dtype, max_panels, problem.v_dim()),
        sparse_(kernels, problem.v_dim()) {}

  /// `results` holds only the block's sequence.
  void run(const RowBlock& block, Strip keys, const ForwardArrays& results) {
    const TaskScope scope(kernels_.of(*block.unit));
    attend(block, keys, results, Products::kUsual);

    static_assert(kMaxBlockPanels <= 32);
    std::uint32_t tainted = 0;
    for (int at = 0; at < block.panels; ++at) {
      if (walk_.has_hidden_scores(at) && is_tainted(at)) tainted |= 1U << at;
    }
    for (; tainted != 0; tainted &= tainted - 1) {
      const RowBlock panel{block.unit, block.strip, block.first + std::countr_zero(tainted), 1};
      attend(panel, keys, results, Products::kSparse);
    }
  }

 private:
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  struct Softmax : RunningSoftmax<T> {
    /// For the keys in the panel's total.
    PerRow<T> settled_max;
    PerRow<double> settled_sum;
  };

  void attend(const RowBlock& block, Strip keys, const ForwardArrays& results, Products products) {
    walk_.start(block);
    long_sums_.start(*block.unit);
    out_.clear(0, block.panels);
    for (int at = 0; at < block.panels; ++at) {
      softmax_[at].max = for_every_row(-kInfinity);
      softmax_[at].sum = {};
    }
    walk_.for_each_tile(keys, [&](const ScoreTile<T>& tile) { absorb(tile, products); });
    for (int at = 0; at < block.panels; ++at) finish(at, keys, results);
  }

  [[nodiscard]] Vectors<T> out_of(int at) const {
    const Panel& panel = walk_.panel(at);
    return out_.vectors(at, panel.rows, panel.unit->in_place ? Lying::kAsRows : Lying::kAsColumns);
  }

  /// Whether a row has finite weights but no finite result. Other rows' NaN is their own.
  [[nodiscard]] bool is_tainted(int at) const {
    const Vectors<T> out = out_of(at);
    if (out.are_finite(kernels_)) return false;
    for (int row = 0; row < walk_.panel(at).rows; ++row) {
      if (std::isnan(softmax_[at].sum.at[row])) continue;
      for (int d = 0; d < out.dim; ++d) {
        if (!std::isfinite(out.at(row, d))) return true;
      }
    }
    return false;
  }

  /// A sink is a key with no value, and the first strip's last. Returns how far the weights shrink.
  T absorb_sink(T& max, T& sum, int head) const {
    const T sink = read_at<T>(*problem_.sinks, {head});
    if (sink == -kInfinity) return 1;
    const T top = std::max(max, sink), shrink = std::exp(max - top);
    sum = sum * shrink + (sink == top ? 1 : std::exp(sink - top));
    max = top;
    return shrink;
  }

  void absorb(const ScoreTile<T>& tile, Products products) {
    const Panel& panel = walk_.panel(tile.panel);
    const AttentionKernels<T>& attention = kernels_.of(*panel.unit);
    RunningSoftmax<T>& softmax = softmax_[tile.panel];
    const Vectors<T> out = out_of(tile.panel);
    if (long_sums_.is_due(tile.panel)) settle(tile.panel);

    attention.absorb(tile.scores, tile.scale, tile.extent, softmax);
    if (tile.dropout) kernels_.multiply(tile.scores, tile.extent, *tile.dropout);
    if (products == Products::kSparse && tile.visible) {
      const auto values_of = [&](int row) { return walk_.rows_in(values_, panel.kv_head(row)); };
      out.scale(kernels_, softmax.rescale);
      sparse_.sum_over_keys(tile.scores, tile.extent, values_of, out);
    } else if (panel.unit->in_place) {
      out.scale(kernels_, softmax.rescale);
      kernels_.sum_over_keys_in_place(tile.scores, walk_.in_place(values_), out.tiles);
    } else {
      attention.sum_over_keys(tile.scores, tile.values, out.dim, tile.extent, softmax.rescale,
                              out.tiles);
    }
  }

  void settle(int at) {
    Softmax& softmax = softmax_[at];
    if (long_sums_.has_total(at)) {
      rescale_totals(at);
    } else {
      softmax.settled_sum = {};
    }
    long_sums_.settle(at, out_of(at));
    softmax.settled_max = softmax.max;
    for (int row = 0; row < walk_.panel(at).rows; ++row) {
      softmax.settled_sum.at[row] += std::exchange(softmax.sum.at[row], 0);
    }
  }

  /// Brings what has settled under the running maximum.
  void rescale_totals(int at) {
    constexpr T kFaintest = -kWeightDepth<T> * std::numbers::ln2_v<T>;
    Softmax& softmax = softmax_[at];
    PerRow<T> factors = for_every_row(T{1});
    bool has_risen = false;
    for (int row = 0; row < walk_.panel(at).rows; ++row) {
      if (softmax.settled_max.at[row] == softmax.max.at[row]) continue;
      const T fall = softmax.settled_max.at[row] - softmax.max.at[row];
      softmax.settled_sum.at[row] *= factors.at[row] = fall < kFaintest ? 0 : std::exp(fall);
      has_risen = true;
    }
    if (has_risen) long_sums_.rescale(at, out_of(at), factors);
  }

  void finish(int at, Strip keys, const ForwardArrays& results) {
    const Panel& panel = walk_.panel(at);
    Softmax& softmax = softmax_[at];
    if (long_sums_.has_total(at)) {
      rescale_totals(at);
      long_sums_.finish(at, out_of(at));
      for (int row = 0; row < panel.rows; ++row) softmax.sum.at[row] += softmax.settled_sum.at[row];
    }

    const auto index_of = [&](int row) { return Index{0, panel.token(row), panel.head(row), 0}; };
    ArrayRows out = rows_at(results.out, panel.rows, problem_.v_dim(), index_of);
    PerRow<T> factors{};
    for (int row = 0; row < panel.rows; ++row) {
      T max = softmax.max.at[row], sum = softmax.sum.at[row];
      if (results.max_logit)
        write_at(*results.max_logit, index_of(row), std::isnan(sum) ? sum : max);
      const T shrink =
          problem_.sinks && keys.index == 0 ? absorb_sink(max, sum, panel.head(row)) : 1;
      factors.at[row] = sum == 0 ? 0 : shrink * values_.scale(panel.kv_head(row)) / sum;
      if (results.lse || results.lse_terms)
        write_lse<T>(results, index_of(row), {max, std::log(sum)});
    }
    if (panel.unit->in_place) {
      kernels_.scale_rows(out_[at], panel.rows, out.length, factors);
      kernels_.store_rows(out_[at], out);
    } else {
      kernels_.store_columns(out_[at], factors, out);
    }
  }

  ScoreWalk<T> walk_;
  const AttentionProblem& problem_;
  const KeyArray& values_;
  const CallKernels<T>& kernels_;
  std::vector<Softmax> softmax_;
  TileSets<T> out_;  ///< unnormalised
  LongSums<T> long_sums_;
  SparseProducts<T> sparse_;
};

}  // namespace attnkit::cpu
