// A state that a warp holds transposed in an accumulator: 16 of its columns are the warp's rows.
// `own` is the first of the thread's two.
#pragma once

#include "cuda/linear/kernels.h"
#include "cuda/ptx/instructions.cuh"

namespace attnkit::gpu::linear {

/// Calls `visit(value, its place in memory)` for the first `dim` rows and `columns` of a state.
template <int kDim, class Visit>
ATTNKIT_DEVICE void for_each_stored(Accumulator<kDim>& values, HeadState state, int dim,
                                    int columns, int own, Visit visit) {
  const int first_row = unhoisted(thread_column());
  float* at = &state.at(first_row, own);
  const int rows[] = {own < columns ? dim - first_row : 0, own + 8 < columns ? dim - first_row : 0};
  const std::int64_t right = 8 * state.column_stride,
                     steps[] = {state.row_stride, 7 * state.row_stride};
#pragma unroll
  for (int row = 0; row < kDim; at = opaque(at + steps[row % 2]), row += row % 2 == 0 ? 1 : 7) {
    if (row < rows[0]) visit(values.at(0, row), at);
    if (row < rows[1]) visit(values.at(1, row), at + right);
  }
}

/// Zeros, and the identity in the columns of a transition: see `ScanPlan::element`.
template <int kDim>
ATTNKIT_DEVICE void set_to_transition(Accumulator<kDim>& values, const ScanPlan& plan, int own) {
  const int one =
      plan.transition_column > 0 ? own - plan.transition_column - thread_column() : -kDim;
  values.for_each([&](float& value, int half, int row) { value = row - 8 * half == one; });
}

}  // namespace attnkit::gpu::linear
