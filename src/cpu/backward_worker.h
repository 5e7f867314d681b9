// One task of the backward pass, or of its derivative: it sums the terms of its visible tiles.
#pragma once

#include <algorithm>

#include "cpu/gradient_sums.h"
#include "cpu/gradient_terms.h"
#include "cpu/long_sums.h"

namespace attnkit::cpu {

/// `Terms` is `GradientTerms` or `HessianTerms`.
template <class T, class Terms>
class BackwardWorker {
 public:
  BackwardWorker(const BackwardCall<T>& call, int max_panels, std::int64_t max_cells)
      : walk_(call.problem, call.source, call.mask, call.kernels, Terms::kPass, max_panels),
        call_(call),
        kernels_(call.kernels),
        max_panels_(max_panels),
        terms_(call, max_panels),
        own_sums_(call.problem, call.arrays, max_panels, max_cells),
        scatter_(call.problem, call.arrays, static_cast<bool>(call.source.gathering)),
        long_dq_(kernels_, call.problem.q.dtype, max_panels, call.problem.qk_dim()) {}

  /// Stores the gradients that are this task's alone, and leaves the others in `partial`: dq when
  /// the unit has other key strips, dk and dv when it has other row strips.
  void run(const BackwardTask& task, const GradientSums<T>* partial) {
    const TaskScope scope(kernels_.of(*task.unit));
    if (!attempt(task, partial, Products::kUsual)) attempt(task, partial, Products::kSparse);
  }

 private:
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

  void load_panel(int at, Strip keys) {
    const Panel& panel = walk_.panel(at);
    terms_.load_panel(at, panel);
    if (!call_.sink_terms || keys.index != 0) return;
    for (int row = 0; row < panel.rows; ++row) {
      write_at(*call_.sink_terms, panel.index_of(row), terms_.sink_term(at, panel, row));
    }
  }

  void take(const ScoreTile<T>& tile, const TileSums<T>& sums, Products products) {
    if (long_dq_.is_due(tile.panel)) long_dq_.settle(tile.panel, sums.dq);
    terms_.add(walk_, tile, sums, products);
  }

  ScoreWalk<T> walk_;
  const BackwardCall<T>& call_;
  const CallKernels<T>& kernels_;
  int max_panels_;
  Terms terms_;
  GradientSums<T> own_sums_;
  KeyScatter<T> scatter_;
  LongSums<T> long_dq_;
};

}  // namespace attnkit::cpu
