// A row's log-sum-exp in arrays: whole, and as its LseTerms, whose unit is 1 on the CPU.
#pragma once

#include <limits>

#include "core/attention/lse_terms.h"
#include "core/attention/problem.h"
#include "cpu/arrays.h"

namespace attnkit::cpu {

/// `array` is [batch, seq, heads, 2].
template <class T>
LseTerms<T> read_terms(const TensorView& array, const Index& row) {
  const std::int64_t offset = offset_of(array, row);
  return {read_real<T>(array.data, array.dtype, offset),
          read_real<T>(array.data, array.dtype, offset + array.strides[3])};
}

/// Writes whichever of the two forms `results` has. Its terms are of type `T`.
template <class T>
void write_lse(const ForwardArrays& results, const Index& row, LseTerms<double> terms) {
  constexpr double kEmpty = -std::numeric_limits<double>::infinity();
  const double lse = terms.max + terms.rest;
  if (results.lse) write_at(*results.lse, row, lse);
  if (!results.lse_terms) return;
  if (terms.max == kEmpty) terms = {0, lse};
  T* pair = static_cast<T*>(results.lse_terms->data) + offset_of(*results.lse_terms, row);
  pair[0] = static_cast<T>(terms.max);
  pair[results.lse_terms->strides[3]] = static_cast<T>(terms.rest);
}

/// An array of terms for the rows of `rows`, which is [batch, seq, heads, ...].
inline TemporaryArray terms_like(TensorView rows, DType dtype) {
  rows.rank = 4;
  rows.shape[3] = 2;
  return {rows, dtype};
}

}  // namespace attnkit::cpu
