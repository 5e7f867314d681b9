// What all the tasks of a backward pass, or of its derivative, read and write.
#pragma once

#include "core/attention/tangents.h"
#include "cpu/call_kernels.h"
#include "cpu/key_source.h"
#include "cpu/normalisers.h"
#include "cpu/panel.h"

namespace attnkit::cpu {

template <class T>
struct BackwardCall {
  const AttentionProblem& problem;
  const BackwardArrays& arrays;
  const Tangents* tangents;  ///< if given, the call writes the gradients' derivatives along them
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

}  // namespace attnkit::cpu
