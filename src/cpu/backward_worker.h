// The backward pass of one task: it recomputes each visible tile's probabilities from lse.
//
//   dP = dO V^T    dS = P * (dP - delta)    dV += P^T dO    dK += dS^T Q    dQ += dS K
//
// where delta = dO . O - d_lse for each row.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "cpu/score_walk.h"

namespace attnkit::cpu {

/// What all the tasks of a call read and write.
template <class T>
struct BackwardCall {
  const AttentionProblem& problem;
  const BackwardArrays& arrays;
  const KeySource& source;
  const MaskProgram& mask;
  const CallKernels<T>& kernels;
  OptionalTensor bias_sums;   ///< of type T and shaped as d_bias; tasks add to it
  OptionalTensor sink_terms;  ///< each row's part of d_sinks, shaped as lse

  void store_dq(const Panel& panel, const Tile<T>* columns) const {
    kernels.store_columns(columns, for_every_row(static_cast<T>(problem.scale)),
                          panel.rows_in(arrays.dq));
  }

  void store_dk_dv(const Unit& unit, int cell, Tile<T>* dk, const Tile<T>* dv) const {
    const ArrayRows keys = cell_in(arrays.dk, unit, cell);
    kernels.scale_rows(dk, keys.count, keys.length, for_every_row(static_cast<T>(problem.scale)));
    kernels.store_rows(dk, keys);
    kernels.store_rows(dv, cell_in(arrays.dv, unit, cell));
  }
};

/// Running sums for so many panels (dq, as columns) and cells (dk and dv, as rows).
template <class T>
struct GradientSums {
  TileSets<T> dq, dk, dv;

  GradientSums(const AttentionProblem& problem, std::int64_t panels, std::int64_t cells)
      : dq(panels, problem.qk_dim()), dk(cells, problem.qk_dim()), dv(cells, problem.v_dim()) {}
};

template <class T>
class BackwardWorker {
 public:
  BackwardWorker(const BackwardCall<T>& call, int max_panels, std::int64_t max_cells)
      : walk_(call.problem, call.source, call.mask, call.kernels, Pass::kBackward, max_panels),
        call_(call),
        kernels_(call.kernels),
        qk_dim_(call.problem.qk_dim()),
        v_dim_(call.problem.v_dim()),
        max_panels_(max_panels),
        statistics_(max_panels),
        q_rows_(max_panels, qk_dim_),
        d_out_rows_(max_panels, v_dim_),
        d_out_columns_(max_panels, v_dim_),
        scratch_(1, v_dim_),
        own_sums_(call.problem, max_panels, max_cells) {}

  /// Stores the gradients that are this task's alone, and leaves the others in `partial`: dq when
  /// the unit has other key strips, dk and dv when it has other row strips.
  void run(const BackwardTask& task, const GradientSums<T>* partial) {
    const Unit& unit = *task.unit;
    const TaskScope scope(kernels_.of(unit));
    const bool whole_dq = task.keys.count == 1, whole_dk = task.rows.count == 1;
    const TileSets<T>& dq = (whole_dq ? own_sums_ : *partial).dq;
    const TileSets<T>& dk = (whole_dk ? own_sums_ : *partial).dk;
    const TileSets<T>& dv = (whole_dk ? own_sums_ : *partial).dv;
    const std::int64_t panels = task.rows.size(unit.panels()), cells = task.keys.size(unit.cells());
    dk.clear(0, cells);
    dv.clear(0, cells);

    for (std::int64_t first = 0; first < panels; first += max_panels_) {
      const auto count = static_cast<int>(std::min<std::int64_t>(max_panels_, panels - first));
      const std::int64_t first_dq = whole_dq ? 0 : first;
      walk_.start({&unit, task.rows, first, count});
      dq.clear(first_dq, count);
      for (int at = 0; at < count; ++at) load_panel(at, task.keys);
      walk_.for_each_tile(task.keys, [&](const ScoreTile<T>& tile) {
        const std::int64_t place = task.keys.place_of(tile.cell);
        differentiate(tile, dq[first_dq + tile.panel], dk[place], dv[place]);
      });
      for (int at = 0; whole_dq && at < count; ++at) call_.store_dq(walk_.panel(at), dq[at]);
    }

    for (std::int64_t place = 0; whole_dk && place < cells; ++place) {
      call_.store_dk_dv(unit, static_cast<int>(task.keys.item(place)), dk[place], dv[place]);
    }
  }

 private:
  struct RowStatistics {
    PerRow<T> lse, delta;
  };

  void differentiate(const ScoreTile<T>& tile, Tile<T>* dq, Tile<T>* dk, Tile<T>* dv) {
    const AttentionKernels<T>& attention = kernels_.of(*walk_.panel(tile.panel).unit);
    const Extent& extent = tile.extent;
    const auto& [lse, delta] = statistics_[tile.panel];
    Tile<T>& weights = tile.scores;
    Tile<T>& d_scores = *scratch_[0];

    attention.dot_keys(tile.values, d_out_columns_[tile.panel], v_dim_, extent, d_scores);
    if (tile.dropout) kernels_.multiply(d_scores, extent, *tile.dropout);
    attention.softmax_backward(weights, tile.scale, d_scores, extent, lse, delta);
    if (tile.dropout) kernels_.multiply(weights, extent, *tile.dropout);
    attention.sum_over_rows(weights, d_out_rows_[tile.panel], v_dim_, extent, dv);

    if (call_.bias_sums) add_to_bias(*call_.bias_sums, tile, d_scores);
    if (tile.cap_slopes) kernels_.multiply(d_scores, extent, *tile.cap_slopes);
    attention.sum_over_rows(d_scores, q_rows_[tile.panel], qk_dim_, extent, dk);
    attention.sum_over_keys(d_scores, tile.keys, qk_dim_, extent, ones_, dq);
  }

  void add_to_bias(const TensorView& sums, const ScoreTile<T>& tile, const Tile<T>& d_scores) {
    const auto [keys, rows] = tile.extent;
    const ArrayRows targets = walk_.panel(tile.panel).scores_in(sums, tile.cell, keys.end);
    for (int row = 0; row < rows; ++row) {
      T* target = reinterpret_cast<T*>(targets.starts[row]);
      for (int key = keys.begin; key < keys.end; ++key) {
        target[key * targets.step] += d_scores.at[key][row];
      }
    }
  }

  void load_panel(int at, Strip keys) {
    const AttentionProblem& problem = call_.problem;
    const BackwardArrays& arrays = call_.arrays;
    const Panel& panel = walk_.panel(at);
    auto& [lse, delta] = statistics_[at];
    ArrayRows q = panel.rows_in(problem.q), d_out = panel.rows_in(arrays.d_out);

    // A row that saw nothing gets probabilities of 0, and whatever else it holds is left unread.
    lse = for_every_row(kInfinity);
    for (int row = 0; row < panel.rows; ++row) {
      const T row_lse = read_at<T>(arrays.lse, panel.index_of(row));
      if (row_lse == -kInfinity) {
        q.starts[row] = d_out.starts[row] = nullptr;
      } else {
        lse.at[row] = row_lse;
      }
    }
    const AttentionKernels<T>& attention = kernels_.of(*panel.unit);
    attention.load_summed(q, q_rows_[at]);
    attention.load_summed(d_out, d_out_rows_[at]);
    attention.load_dotted(d_out, 1, d_out_columns_[at]);
    attention.dot_own_rows(panel.rows_in(arrays.out), d_out_columns_[at], scratch_[0], delta);

    for (int row = 0; arrays.d_lse && row < panel.rows; ++row) {
      if (lse.at[row] != kInfinity) delta.at[row] -= read_at<T>(*arrays.d_lse, panel.index_of(row));
    }
    if (!call_.sink_terms || !problem.sinks || keys.index != 0) return;
    for (int row = 0; row < panel.rows; ++row) {
      const T probability = std::exp(read_at<T>(*problem.sinks, {panel.head(row)}) - lse.at[row]);
      write_at(*call_.sink_terms, panel.index_of(row), -probability * delta.at[row]);
    }
  }

  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  ScoreWalk<T> walk_;
  PerRow<T> ones_ = for_every_row(T{1});
  const BackwardCall<T>& call_;
  const CallKernels<T>& kernels_;
  int qk_dim_, v_dim_, max_panels_;
  std::vector<RowStatistics> statistics_;
  TileSets<T> q_rows_, d_out_rows_, d_out_columns_;
  TileSets<T> scratch_;
  GradientSums<T> own_sums_;
};

}  // namespace attnkit::cpu
