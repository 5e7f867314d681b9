// The operations on tiles: the only code that is compiled once for each instruction set.
#pragma once

#include "cpu/tile.h"

namespace attnkit::cpu {

/// Which products will read a cell's keys or values: `dot_keys`, `sum_over_keys` or both.
enum class KeyUse : std::uint8_t { kDots, kSums, kBoth };

/// The steps of softmax attention that a matrix unit takes in its own way. The loads write operands
/// in a form that only the same table's products can read. Scores and sums are plain tiles.
template <class T>
struct AttentionKernels {
  /// Whether they run under `FlushSubnormals`, as their products lose subnormals anyway.
  bool flushes_subnormals;
  /// A thread calls the rest only between these two.
  void (*begin)();
  void (*end)();

  void (*load_keys)(const ArrayRows& from, KeyUse use, Tile<T>* keys);
  /// For `dot_keys`. Returns the part of `factor` that it left for the caller to apply.
  T (*load_dotted)(const ArrayRows& from, T factor, Tile<T>* columns);
  /// For `sum_over_rows`.
  void (*load_summed)(const ArrayRows& from, Tile<T>* rows);

  /// scores[key][row] = keys[key] . columns[row]
  void (*dot_keys)(const Tile<T>* keys, const Tile<T>* columns, int dim, const Extent& extent,
                   Tile<T>& scores);
  /// dots[row] = rows[row] . columns[row], rounded exactly as `dot_keys` rounds.
  void (*dot_own_rows)(const ArrayRows& rows, const Tile<T>* columns, Tile<T>* scratch,
                       PerRow<T>& dots);
  /// columns[row] = rescale[row] * columns[row] + sum of weights[key][row] * values[key]
  void (*sum_over_keys)(const Tile<T>& weights, const Tile<T>* values, int dim,
                        const Extent& extent, const PerRow<T>& rescale, Tile<T>* columns);
  /// sums[key] += sum of weights[key][row] * rows[row]
  void (*sum_over_rows)(const Tile<T>& weights, const Tile<T>* rows, int dim, const Extent& extent,
                        Tile<T>* sums);

  // `scale` is 1, or what `load_dotted` left if that is positive.
  /// Turns scores into weights relative to the new running maximum.
  void (*absorb)(Tile<T>& scores, T scale, const Extent& extent, RunningSoftmax<T>& softmax);
  /// Turns scores into probabilities, and the probabilities' gradients into the scores'.
  void (*softmax_backward)(Tile<T>& scores, T scale, Tile<T>& gradients, const Extent& extent,
                           const PerRow<T>& lse, const PerRow<T>& delta);
};

template <class T>
struct LinearKernels;

/// `T` is the type of the arithmetic, float or double.
template <class T>
struct TileKernels {
  AttentionKernels<T> attention;

  // simd/transfer.h. Loads pad with zeros up to a whole vector.
  void (*load_rows)(const ArrayRows& from, T factor, Tile<T>* rows);
  void (*load_columns)(const ArrayRows& from, T factor, Tile<T>* columns);
  void (*store_rows)(const Tile<T>* rows, const ArrayRows& to);
  /// A factor of 0 gives 0 whatever the row holds.
  void (*store_columns)(const Tile<T>* columns, const PerRow<T>& factors, const ArrayRows& to);

  // simd/products.h.
  /// dots[row] = a[row] . b[row] for two sets of columns
  void (*dot_columns)(const Tile<T>* a, const Tile<T>* b, int dim, int rows, PerRow<T>& dots);

  // simd/in_place.h. Queries and results are rows, grouped by KV head.
  /// scores[key][row] = keys[key] . rows[row], for the listed keys only
  void (*dot_keys_in_place)(const CellInPlace& keys, const Tile<T>* rows, Tile<T>& scores);
  /// rows[row] += sum of weights[key][row] * values[key]
  void (*sum_over_keys_in_place)(const Tile<T>& weights, const CellInPlace& values, Tile<T>* rows);
  /// A factor of 0 gives 0 whatever the row holds.
  void (*scale_rows)(Tile<T>* rows, int count, int dim, const PerRow<T>& factors);

  // simd/sums.h.
  void (*scale_columns)(Tile<T>* columns, int count, int dim, const PerRow<T>& factors);
  /// totals += sums, which leaves the rounding errors in `sums`
  void (*carry)(Tile<T>& sums, const Extent& extent, Tile<T>& totals);
  bool (*is_finite)(const Tile<T>& tile, const Extent& extent);
  /// sums[j] += sum of weights[i] * relu(tile[i][j]), for whole vectors of j. NaN stays NaN.
  void (*add_rectified)(const Tile<T>& tile, const Extent& extent, const PerRow<T>& weights,
                        T* sums);
  /// sums[row] += sum of tile[key][row]
  void (*add_up_keys)(const Tile<T>& tile, const Extent& extent, PerRow<double>& sums);

  // simd/softmax.h.
  /// Turns scores into probabilities.
  void (*exponentiate)(Tile<T>& scores, const Extent& extent, const PerRow<T>& lse);

  // simd/modifiers.h.
  /// Writes `hidden` where a row does not see a key.
  void (*hide)(Tile<T>& tile, const Extent& extent, const VisibleKeys& visible, T hidden);
  /// Leaves the derivative of the cap in `slopes`.
  void (*softcap)(Tile<T>& scores, const Extent& extent, T cap, Tile<T>& slopes);
  /// `diagonals` holds each row's position, counted from the tile's first key.
  void (*alibi)(Tile<T>& scores, const Extent& extent, const PerRow<T>& slopes,
                const PerRow<T>& diagonals);
  /// 0 for a dropped element, else 1 / (1 - probability).
  void (*draw_dropout)(const DropoutTile& dropout, const RowPlaces& places, const Extent& extent,
                       Tile<T>& factors);
  void (*scale)(Tile<T>& tile, const Extent& extent, T factor);
  /// tile[key][row] -= amounts[row]
  void (*lower)(Tile<T>& tile, const Extent& extent, const PerRow<T>& amounts);
  void (*add)(Tile<T>& tile, const Extent& extent, const Tile<T>& terms);
  void (*multiply)(Tile<T>& tile, const Extent& extent, const Tile<T>& factors);
  /// tile += a * b
  void (*add_products)(Tile<T>& tile, const Extent& extent, const Tile<T>& a, const Tile<T>& b);

  const LinearKernels<T>* linear;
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
namespace amx {
extern const AttentionKernels<float> kAttention;
}

}  // namespace attnkit::cpu
