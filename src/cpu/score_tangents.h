// What forward-mode and second derivatives share: how a tile's scores move with the inputs.
//
//   R' = scale * (Q' K^T + Q K'^T)    S' = cap_slopes * R' + bias'
//
// Only the scores themselves may come from a matrix unit, as they need the forward's bits. The
// derivatives subtract large terms from each other, so all their operands are plain tiles of `T`.
#pragma once

#include <optional>

#include "core/attention/tangents.h"
#include "cpu/score_walk.h"

namespace attnkit::cpu {

/// Its keys and values are plain tiles, and its scores have their scale. What is null is zero.
template <class T>
struct TangentTile : ScoreTile<T> {
  const Tile<T>* t_keys;
  const Tile<T>* t_values;
  Tile<T>* t_scores;      ///< 0 where hidden
  const Tile<T>* t_dots;  ///< R', under a softcap
};

/// One array of keys and one of values, either of which may be absent, and a cell of each.
template <class T>
class PlainCell {
 public:
  PlainCell(const OptionalTensor& k, const OptionalTensor& v)
      : values_in_keys_(k && v && starts_rows_of(*v, *k)),
        keys_(1, k ? static_cast<int>(k->shape[3]) : 0),
        values_(1, v && !values_in_keys_ ? static_cast<int>(v->shape[3]) : 0) {
    if (k) k_.emplace(*k);
    if (v) v_.emplace(*v);
  }

  void load(const TileKernels<T>& kernels, const ScoreWalk<T>& walk, int kv_head) {
    if (k_) kernels.load_rows(walk.rows_in(*k_, kv_head), 1, keys_[0]);
    if (v_ && !values_in_keys_) kernels.load_rows(walk.rows_in(*v_, kv_head), 1, values_[0]);
  }

  [[nodiscard]] const KeyArray& k() const { return *k_; }
  [[nodiscard]] const KeyArray& v() const { return *v_; }
  [[nodiscard]] const Tile<T>* keys() const { return k_ ? keys_[0] : nullptr; }
  [[nodiscard]] const Tile<T>* values() const {
    return !v_ ? nullptr : values_in_keys_ ? keys_[0] : values_[0];
  }

 private:
  std::optional<KeyArray> k_, v_;
  bool values_in_keys_;
  TileSets<T> keys_, values_;
};

/// One worker's. Only the constructor allocates.
template <class T>
class ScoreTangents {
 public:
  ScoreTangents(const AttentionProblem& problem, const Tangents& tangents,
                const TileKernels<T>& kernels, Pass pass, int max_panels)
      : problem_(problem),
        tangents_(tangents),
        kernels_(kernels),
        cell_(only_if(pass == Pass::kHvp || tangents.q, problem.k),
              only_if(pass == Pass::kHvp || tangents.move_scores(), problem.v)),
        t_cell_(tangents.k, tangents.v),
        queries_(tangents.k ? max_panels : 0, problem.qk_dim()),
        t_queries_(tangents.q ? max_panels : 0, problem.qk_dim()),
        work_(allocate<WorkTiles>(1)) {}

  void load_panel(int at, const Panel& panel) {
    const auto scale = static_cast<T>(problem_.scale);
    if (tangents_.k) kernels_.load_columns(panel.rows_in(problem_.q), scale, queries_[at]);
    if (tangents_.q) kernels_.load_columns(panel.rows_in(*tangents_.q), scale, t_queries_[at]);
  }

  /// For each tile of the walk in turn. The result lasts until the next call.
  TangentTile<T> of(const ScoreWalk<T>& walk, const ScoreTile<T>& scored) {
    const Panel& panel = walk.panel(scored.panel);
    if (scored.has_new_keys) {
      cell_.load(kernels_, walk, panel.unit->kv_head);
      t_cell_.load(kernels_, walk, panel.unit->kv_head);
    }
    TangentTile<T> tile{scored, t_cell_.keys(), t_cell_.values(), nullptr, nullptr};
    tile.keys = cell_.keys();
    tile.values = cell_.values();
    if (tile.scale != 1) kernels_.scale(tile.scores, tile.extent, std::exchange(tile.scale, 1));
    differentiate(panel, tile);
    return tile;
  }

  /// Where the tangents of the keys and values lie.
  [[nodiscard]] const PlainCell<T>& t_cell() const { return t_cell_; }

 private:
  struct WorkTiles {
    Tile<T> sum, term, dots;
  };

  static OptionalTensor only_if(bool is_needed, const TensorView& array) {
    return is_needed ? OptionalTensor(array) : std::nullopt;
  }

  void differentiate(const Panel& panel, TangentTile<T>& tile) {
    WorkTiles& work = work_[0];
    const Extent& extent = tile.extent;
    const auto add_term = [&](auto write) {
      write(tile.t_scores ? work.term : work.sum);
      if (tile.t_scores) kernels_.add(work.sum, extent, work.term);
      tile.t_scores = &work.sum;
    };
    const auto add_dots = [&](const Tile<T>* keys, const Tile<T>* queries) {
      add_term([&](Tile<T>& term) {
        kernels_.attention.dot_keys(keys, queries, problem_.qk_dim(), extent, term);
      });
    };
    if (tangents_.q) add_dots(tile.keys, t_queries_[tile.panel]);
    if (tangents_.k) add_dots(tile.t_keys, queries_[tile.panel]);
    if (tile.t_scores && tile.cap_slopes) {
      tile.t_dots = &(work.dots = work.sum);
      kernels_.multiply(work.sum, extent, *tile.cap_slopes);
    }
    if (tangents_.bias) {
      add_term([&](Tile<T>& term) {
        load_bias(kernels_, *tangents_.bias, panel, tile.list, extent, term);
      });
    }
    if (tile.t_scores && tile.visible) kernels_.hide(work.sum, extent, *tile.visible, 0);
  }

  const AttentionProblem& problem_;
  const Tangents& tangents_;
  const TileKernels<T>& kernels_;
  PlainCell<T> cell_, t_cell_;
  TileSets<T> queries_, t_queries_;  ///< as columns, with the scale
  Buffer<WorkTiles> work_;
};

}  // namespace attnkit::cpu
