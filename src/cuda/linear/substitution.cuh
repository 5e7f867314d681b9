#pragma once

#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu::linear {

/// A row of (I - N)^-1 by substitution, for the part of `n` below its diagonal. Powers of N would
/// overflow when a token repeats.
template <int kSize, int kStride>
ATTNKIT_DEVICE void solve_row(float (&x)[kSize], const float (&n)[kSize][kStride], int row) {
#pragma unroll
  for (int j = 0; j < kSize; ++j) x[j] = static_cast<float>(j) == static_cast<float>(row);
#pragma unroll
  for (int by = kSize - 1; by > 0; --by) {
#pragma unroll
    for (int j = 0; j < by; ++j) x[j] = fmaf(x[by], n[by][j], x[j]);
  }
}

}  // namespace attnkit::gpu::linear
