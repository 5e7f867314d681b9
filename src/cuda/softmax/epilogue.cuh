// The last step of a forward kernel.
#pragma once

#include "cuda/runtime/rows.h"
#include "cuda/schedule/schedule.h"
#include "cuda/softmax/online.cuh"

namespace attnkit::gpu {

/// For the 16 queries from `first_row` on, as far as the sequence has them.
ATTNKIT_DEVICE void store_lse(const OnlineSoftmax::Result& result, const LseRows& arrays,
                              const Work& work, int first_row) {
  if (thread_column() != 0) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + thread_row() + 8 * half;
    const float lse = result.lse.of[half];
    if (auto* to = arrays.lse.at<float>(work.sequence, Axis::kQueries, row, work.head)) *to = lse;
    if (fabsf(lse) < arrays.huge) continue;
    if (auto* to = arrays.terms.at<float>(work.sequence, Axis::kQueries, row, work.head)) {
      to[0] = result.terms[half].max;
      to[arrays.term_stride] = result.terms[half].rest;
    }
  }
}

}  // namespace attnkit::gpu
