// The forward pass of one task: an online softmax over a block's visible tiles.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "cpu/score_walk.h"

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
        out_(max_panels, problem.v_dim()) {}

  /// `results` holds only the block's sequence.
  void run(const RowBlock& block, Strip keys, const ForwardArrays& results) {
    const AttentionKernels<T>& attention = kernels_.of(*block.unit);
    const TaskScope scope(attention);
    const bool in_place = block.unit->in_place;
    const int dim = problem_.v_dim();
    walk_.start(block);
    out_.clear(0, block.panels);
    for (int at = 0; at < block.panels; ++at) start_softmax(at, keys);

    walk_.for_each_tile(keys, [&](const ScoreTile<T>& tile) {
      RunningSoftmax<T>& softmax = softmax_[tile.panel];
      Tile<T>* out = out_[tile.panel];
      attention.absorb(tile.scores, tile.scale, tile.extent, softmax);
      if (tile.dropout) kernels_.multiply(tile.scores, tile.extent, *tile.dropout);
      if (in_place) {
        kernels_.scale_rows(out, tile.extent.rows, dim, softmax.rescale);
        kernels_.sum_over_keys_in_place(tile.scores, walk_.in_place(values_), out);
      } else {
        attention.sum_over_keys(tile.scores, tile.values, dim, tile.extent, softmax.rescale, out);
      }
    });

    for (int at = 0; at < block.panels; ++at) finish(at, results);
  }

 private:
  /// A sink is a key with no value, which the first strip has already absorbed.
  void start_softmax(int at, Strip keys) {
    RunningSoftmax<T>& softmax = softmax_[at];
    softmax.max = for_every_row(-std::numeric_limits<T>::infinity());
    softmax.sum = {};
    if (!problem_.sinks || keys.index != 0) return;
    const Panel& panel = walk_.panel(at);
    for (int row = 0; row < panel.rows; ++row) {
      softmax.max.at[row] = read_at<T>(*problem_.sinks, {panel.head(row)});
      softmax.sum.at[row] = 1;
    }
  }

  void finish(int at, const ForwardArrays& results) {
    const Panel& panel = walk_.panel(at);
    const RunningSoftmax<T>& softmax = softmax_[at];
    const auto index_of = [&](int row) { return Index{0, panel.token(row), panel.head(row), 0}; };
    ArrayRows out = rows_at(results.out, panel.rows, problem_.v_dim(), index_of);
    PerRow<T> factors{};
    for (int row = 0; row < panel.rows; ++row) {
      const T sum = softmax.sum.at[row];
      factors.at[row] = sum == 0 ? 0 : values_.scale(panel.kv_head(row)) / sum;
      if (!results.lse) continue;
      write_at(*results.lse, index_of(row), double{softmax.max.at[row]} + std::log(sum));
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
  std::vector<RunningSoftmax<T>> softmax_;
  TileSets<T> out_;  ///< unnormalised; as rows for a unit read in place, else as columns
};

}  // namespace attnkit::cpu
