// The last step of a forward kernel.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/rows.h"
#include "cuda/common/schedule.h"

namespace attnkit::gpu {

/// For the 16 queries from `first_row` on, as far as the sequence has them.
ATTNKIT_DEVICE void store_lse(PerRow lse, const Rows& array, const Work& work, int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + thread_row() + 8 * half;
    float* target = array.at<float>(work.sequence, Axis::kQueries, row, work.head);
    if (thread_column() == 0 && target != nullptr) *target = lse.of[half];
  }
}

}  // namespace attnkit::gpu
