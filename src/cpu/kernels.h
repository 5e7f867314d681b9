// The operations on tiles: the only code that is compiled once for each instruction set.
#pragma once

#include "cpu/tile.h"

namespace attnkit::cpu {

/// `T` is the type of the arithmetic, float or double.
template <class T>
struct TileKernels {
  // simd/transfer.h. Loads pad with zeros up to a whole vector.
  void (*load_rows)(const ArrayRows& from, T factor, Tile<T>* rows);
  void (*load_columns)(const ArrayRows& from, T factor, Tile<T>* columns);
  void (*store_rows)(const Tile<T>* rows, const ArrayRows& to);
  /// A factor of 0 gives 0 whatever the row holds.
  void (*store_columns)(const Tile<T>* columns, const PerRow<T>& factors, const ArrayRows& to);

  // simd/products.h.
  /// scores[key][row] = keys[key] . columns[row]
  void (*dot_keys)(const Tile<T>* keys, const Tile<T>* columns, int dim, const Extent& extent,
                   Tile<T>& scores);
  /// dots[row] = a[row] . b[row] for two sets of columns, rounded exactly as `dot_keys` rounds.
  void (*dot_columns)(const Tile<T>* a, const Tile<T>* b, int dim, int rows, PerRow<T>& dots);
  /// columns[row] = rescale[row] * columns[row] + sum of weights[key][row] * values[key]
  void (*sum_over_keys)(const Tile<T>& weights, const Tile<T>* values, int dim,
                        const Extent& extent, const PerRow<T>& rescale, Tile<T>* columns);
  /// sums[key] += sum of weights[key][row] * rows[row]
  void (*sum_over_rows)(const Tile<T>& weights, const Tile<T>* rows, int dim, const Extent& extent,
                        Tile<T>* sums);

  // simd/in_place.h. Queries and results are rows, grouped by KV head.
  /// scores[key][row] = keys[key] . rows[row], for the listed keys only
  void (*dot_keys_in_place)(const CellInPlace& keys, const Tile<T>* rows, Tile<T>& scores);
  /// rows[row] += sum of weights[key][row] * values[key]
  void (*sum_over_keys_in_place)(const Tile<T>& weights, const CellInPlace& values, Tile<T>* rows);
  /// A factor of 0 gives 0 whatever the row holds.
  void (*scale_rows)(Tile<T>* rows, int count, int dim, const PerRow<T>& factors);

  // simd/softmax.h.
  /// Turns scores into weights relative to the new running maximum.
  void (*absorb)(Tile<T>& scores, const Extent& extent, RunningSoftmax<T>& softmax);
  /// Turns scores into probabilities, and the probabilities' gradients into the scores'.
  void (*softmax_backward)(Tile<T>& scores, Tile<T>& gradients, const Extent& extent,
                           const PerRow<T>& lse, const PerRow<T>& delta);

  // simd/modifiers.h.
  void (*hide)(Tile<T>& scores, const Extent& extent, const VisibleKeys& visible);
  /// Leaves the derivative of the cap in `slopes`.
  void (*softcap)(Tile<T>& scores, const Extent& extent, T cap, Tile<T>& slopes);
  /// `diagonals` holds each row's position, counted from the tile's first key.
  void (*alibi)(Tile<T>& scores, const Extent& extent, const PerRow<T>& slopes,
                const PerRow<T>& diagonals);
  /// 0 for a dropped element, else 1 / (1 - probability).
  void (*draw_dropout)(const DropoutTile& dropout, const RowPlaces& places, const Extent& extent,
                       Tile<T>& factors);
  void (*add)(Tile<T>& tile, const Extent& extent, const Tile<T>& terms);
  void (*multiply)(Tile<T>& tile, const Extent& extent, const Tile<T>& factors);

  // simd/linear.h. Keys are columns, all else is rows, and scores are [row][key] with key <= row.
  void (*exponentiate)(PerRow<T>& values, int count);
  /// scores[row][key] = rows[row] . keys[key]
  void (*dot_earlier_keys)(const Tile<T>* rows, const Tile<T>* keys, int dim, int tokens,
                           Tile<T>& scores);
  /// scores[row][key] *= exp(levels[row] - levels[key])
  void (*decay_scores)(Tile<T>& scores, int tokens, const Levels<T>& levels);
  /// rows[row] += sum of weights[row][key] * values[key], for what `decay_scores` left
  void (*sum_over_earlier_keys)(const Tile<T>& weights, const Tile<T>* values, int dim, int tokens,
                                Tile<T>* rows);
  /// results[row] = rows[row] . state
  void (*read_state)(const Tile<T>* rows, const StateTiles<T>& state, int tokens, Tile<T>* results,
                     Lookahead& ahead);
  /// state = kept * state + sum of the outer products of keys[key] and values[key]
  void (*write_state)(const Tile<T>* keys, const Tile<T>* values, int tokens, T kept,
                      const StateTiles<T>& state, Lookahead& ahead);
  /// dots[row] = a[row] . b[row]
  void (*dot_rows)(const Tile<T>* a, const Tile<T>* b, int count, int dim, PerRow<T>& dots);
  /// rows[row] += factors[row] * terms[row]
  void (*add_scaled_rows)(const Tile<T>* terms, int count, int dim, const PerRow<T>& factors,
                          Tile<T>* rows);
  /// In place, state[d] = kept * state[d] + key[d] * value; then out += query[d] * state[d]
  void (*step_state)(const ArrayRows& state, const T* query, const T* key, const Tile<T>* value,
                     Retention<T> kept, Tile<T>* out);
};

struct KernelSet {
  TileKernels<float> fp32;
  TileKernels<double> fp64;
};

namespace generic {
extern const KernelSet kKernels;
}
namespace avx2 {
extern const KernelSet kKernels;
}
namespace avx512 {
extern const KernelSet kKernels;
}

}  // namespace attnkit::cpu
