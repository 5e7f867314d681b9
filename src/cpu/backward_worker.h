// The backward pass of one task: it recomputes each visible tile's probabilities from lse.
//
//   dP = dO V^T    dS = P * (dP - delta)    dV += P^T dO    dK += dS^T Q    dQ += dS K
//
// where delta = dO . O - d_lse for each row.
#pragma once

#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "cpu/gradient_sums.h"
#include "cpu/long_sums.h"
#include "cpu/normalisers.h"
#include "cpu/score_walk.h"
#include "cpu/sparse_products.h"

namespace attnkit::cpu {

/// What all the tasks of a call read and write.
template <class T>
struct BackwardCall {
  const AttentionProblem& problem;
  const BackwardArrays& arrays;
  const KeySource& source;
  const MaskProgram& mask;
  const CallKernels<T>& kernels;
  const Normalisers<T>& normalisers;
  OptionalTensor bias_sums;   ///< of type T and shaped as d_bias; tasks add to it
  OptionalTensor sink_terms;  ///< each row's part of d_sinks, shaped as lse

  /// What the sums for dq and dk still lack. One that dv shares has to take the scale with its
  /// terms.
  [[nodiscard]] T final_scale() const {
    return arrays.adds_dv_to_dk() ? 1 : static_cast<T>(problem.scale);
  }

  void store_dq(const Panel& panel, const Tile<T>* columns) const {
    kernels.store_columns(columns, for_every_row(final_scale()), panel.rows_in(arrays.dq));
  }

  void store_dk_dv(const Unit& unit, int cell, Tile<T>* dk, const Tile<T>* dv) const {
    const ArrayRows keys = cell_in(arrays.dk, unit, cell);
    kernels.scale_rows(dk, keys.count, keys.length, for_every_row(final_scale()));
    kernels.store_rows(dk, keys);
    if (!arrays.adds_dv_to_dk()) kernels.store_rows(dv, cell_in(arrays.dv, unit, cell));
  }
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
        own_sums_(call.problem, call.arrays, max_panels, max_cells),
        scatter_(call.problem, call.arrays, static_cast<bool>(call.source.gathering)),
        long_dq_(kernels_, call.problem.q.dtype, max_panels, qk_dim_),
        sparse_(kernels_, std::max(qk_dim_, v_dim_)) {}

  /// Stores the gradients that are this task's alone, and leaves the others in `partial`: dq when
  /// the unit has other key strips, dk and dv when it has other row strips.
  void run(const BackwardTask& task, const GradientSums<T>* partial) {
    const TaskScope scope(kernels_.of(*task.unit));
    if (!attempt(task, partial, Products::kUsual)) attempt(task, partial, Products::kSparse);
  }

 private:
  struct RowStatistics {
    PerRow<T> max, rest, delta;
    bool has_max;  ///< most panels' are all 0
  };

  /// Where one tile's gradients are summed.
  struct TileSums {
    Vectors<T> dq, dk, dv;
  };

  /// Returns false if a NaN or an infinity may have crossed the mask.
  bool attempt(const BackwardTask& task, const GradientSums<T>* partial, Products products) {
    const Unit& unit = *task.unit;
    const bool whole_dq = task.keys.count == 1, whole_dk = task.rows.count == 1;
    const GradientSums<T>& of_rows = whole_dq ? own_sums_ : *partial;
    const GradientSums<T>& of_keys = whole_dk ? own_sums_ : *partial;
    const std::int64_t panels = task.rows.size(unit.panels()), cells = task.keys.size(unit.cells());
    of_keys.dk.clear(0, cells);
    of_keys.dv.clear(0, cells);
    if (unit.gathers()) scatter_.start();

    bool hides = false, tainted = false;
    for (std::int64_t first = 0; first < panels; first += max_panels_) {
      const auto count = static_cast<int>(std::min<std::int64_t>(max_panels_, panels - first));
      const std::int64_t first_dq = whole_dq ? 0 : first;
      const auto dq_of = [&](int at) { return of_rows.dq_at(first_dq + at, walk_.panel(at).rows); };
      walk_.start({&unit, task.rows, first, count});
      long_dq_.start(unit);
      of_rows.dq.clear(first_dq, count);
      for (int at = 0; at < count; ++at) load_panel(at, task.keys);
      walk_.for_each_tile(task.keys, [&](const ScoreTile<T>& tile) {
        if (unit.gathers()) {
          const GradientSums<T>& terms = scatter_.terms();
          take(tile, {dq_of(tile.panel), terms.dk_at(0), terms.dv_at(0)}, products);
          return scatter_.add(tile.list, task.keys, of_keys);
        }
        const std::int64_t place = task.keys.place_of(tile.list.first / kTileSize);
        take(tile, {dq_of(tile.panel), of_keys.dk_at(place), of_keys.dv_at(place)}, products);
      });
      for (int at = 0; at < count; ++at) {
        long_dq_.finish(at, dq_of(at));
        hides |= walk_.has_hidden_scores(at);
        tainted |= hides && !dq_of(at).are_finite(kernels_);
        if (whole_dq) call_.store_dq(walk_.panel(at), dq_of(at).tiles);
      }
    }

    for (std::int64_t place = 0; place < cells; ++place) {
      const auto cell = static_cast<int>(task.keys.item(place));
      const int keys = std::min(kTileSize, unit.sequence.k_len - cell * kTileSize);
      if (unit.gathers()) scatter_.finish(of_keys, place);
      const Vectors<T> dk = of_keys.dk_at(place, keys), dv = of_keys.dv_at(place, keys);
      tainted |= hides && !(dk.are_finite(kernels_) && dv.are_finite(kernels_));
      if (whole_dk) call_.store_dk_dv(unit, cell, dk.tiles, dv.tiles);
    }
    return !tainted;
  }

  void take(const ScoreTile<T>& tile, const TileSums& sums, Products products) {
    if (long_dq_.is_due(tile.panel)) long_dq_.settle(tile.panel, sums.dq);
    differentiate(tile, products);
    if (products == Products::kSparse && tile.visible) return add_sparsely(tile, sums);
    add(tile, sums);
  }

  /// Turns the tile's scores into weights, and leaves their gradients in `d_scores()`.
  void differentiate(const ScoreTile<T>& tile, Products products) {
    const AttentionKernels<T>& attention = kernels_.of(*walk_.panel(tile.panel).unit);
    const Extent& extent = tile.extent;
    const auto& [max, rest, delta, has_max] = statistics_[tile.panel];
    T scale = tile.scale;
    if (has_max) {
      if (scale != 1) kernels_.scale(tile.scores, extent, std::exchange(scale, 1));
      kernels_.lower(tile.scores, extent, max);
    }
    attention.dot_keys(tile.values, d_out_columns_[tile.panel], v_dim_, extent, d_scores());
    if (tile.dropout) kernels_.multiply(d_scores(), extent, *tile.dropout);
    attention.softmax_backward(tile.scores, scale, d_scores(), extent, rest, delta);
    if (tile.dropout) kernels_.multiply(tile.scores, extent, *tile.dropout);

    // Other tasks add to the bias too, so the first attempt has to be right, and the only one.
    if (call_.bias_sums && products == Products::kUsual) {
      if (tile.visible) kernels_.hide(d_scores(), extent, *tile.visible, 0);
      add_to_bias(*call_.bias_sums, tile);
    }
    if (tile.cap_slopes) kernels_.multiply(d_scores(), extent, *tile.cap_slopes);
    if (own_sums_.adds_dv_to_dk)
      kernels_.scale(d_scores(), extent, static_cast<T>(call_.problem.scale));
  }

  void add(const ScoreTile<T>& tile, const TileSums& sums) {
    const AttentionKernels<T>& attention = kernels_.of(*walk_.panel(tile.panel).unit);
    const Extent& extent = tile.extent;
    attention.sum_over_rows(tile.scores, d_out_rows_[tile.panel], v_dim_, extent, sums.dv.tiles);
    attention.sum_over_rows(d_scores(), q_rows_[tile.panel], qk_dim_, extent, sums.dk.tiles);
    attention.sum_over_keys(d_scores(), tile.keys, qk_dim_, extent, ones_, sums.dq.tiles);
  }

  void add_sparsely(const ScoreTile<T>& tile, const TileSums& sums) {
    const Panel& panel = walk_.panel(tile.panel);
    const Extent& extent = tile.extent;
    const ArrayRows keys = walk_.rows_in(call_.source.k, panel.unit->kv_head);
    kernels_.hide(tile.scores, extent, *tile.visible, 0);
    kernels_.hide(d_scores(), extent, *tile.visible, 0);
    sparse_.sum_over_rows(tile.scores, extent, panel.rows_in(call_.arrays.d_out), sums.dv);
    sparse_.sum_over_rows(d_scores(), extent, panel.rows_in(call_.problem.q), sums.dk);
    sparse_.sum_over_keys(
        d_scores(), extent, [&](int /*row*/) -> auto& { return keys; }, sums.dq);
  }

  [[nodiscard]] Tile<T>& d_scores() const { return *scratch_[0]; }

  void add_to_bias(const TensorView& sums, const ScoreTile<T>& tile) {
    const auto [keys, rows] = tile.extent;
    const Tile<T>& terms = d_scores();
    const ArrayRows targets = walk_.panel(tile.panel).scores_in(sums, 0, 0);
    for (int row = 0; row < rows; ++row) {
      T* target = reinterpret_cast<T*>(targets.starts[row]);
      for (int key = keys.begin; key < keys.end; ++key) {
        target[tile.list[key] * targets.step] += terms.at[key][row];
      }
    }
  }

  void load_panel(int at, Strip keys) {
    const AttentionProblem& problem = call_.problem;
    const BackwardArrays& arrays = call_.arrays;
    const Panel& panel = walk_.panel(at);
    auto& [max, rest, delta, has_max] = statistics_[at];
    ArrayRows q = panel.rows_in(problem.q), d_out = panel.rows_in(arrays.d_out);

    // A row that saw nothing gets probabilities of 0, and whatever else it holds is left unread.
    max = {};
    rest = for_every_row(kInfinity);
    has_max = false;
    for (int row = 0; row < panel.rows; ++row) {
      const LseTerms<T> terms = call_.normalisers.of(panel.index_of(row));
      if (terms.rest == -kInfinity) {
        q.starts[row] = d_out.starts[row] = nullptr;
        continue;
      }
      max.at[row] = terms.max;
      rest.at[row] = terms.rest;
      has_max |= terms.max != 0;
    }
    const AttentionKernels<T>& attention = kernels_.of(*panel.unit);
    attention.load_summed(q, q_rows_[at]);
    attention.load_summed(d_out, d_out_rows_[at]);
    attention.load_dotted(d_out, 1, d_out_columns_[at]);
    attention.dot_own_rows(panel.rows_in(arrays.out), d_out_columns_[at], scratch_[0], delta);

    for (int row = 0; arrays.d_lse && row < panel.rows; ++row) {
      if (rest.at[row] != kInfinity)
        delta.at[row] -= read_at<T>(*arrays.d_lse, panel.index_of(row));
    }
    if (!call_.sink_terms || !problem.sinks || keys.index != 0) return;
    for (int row = 0; row < panel.rows; ++row) {
      const T sink = read_at<T>(*problem.sinks, {panel.head(row)});
      const T probability = std::exp((sink - max.at[row]) - rest.at[row]);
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
  KeyScatter<T> scatter_;
  LongSums<T> long_dq_;
  SparseProducts<T> sparse_;
};

}  // namespace attnkit::cpu
