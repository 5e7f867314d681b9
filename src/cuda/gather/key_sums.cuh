// Adding to KeySums.
#pragma once

#include "cuda/gather/key_sums.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

/// What a key's shares are multiplied by in fixed point.
ATTNKIT_DEVICE double units_per_one(const KeySums& sums, std::int64_t row) {
  const int exponent = static_cast<int>(sums.largest[row] >> 23) - 126;
  return __hiloint2double((1023 + sums.share_bits - exponent) << 20, 0);
}

/// NaN counts as the largest.
ATTNKIT_DEVICE std::uint32_t size_bits(float share) { return __float_as_uint(share) & 0x7FFFFFFF; }

ATTNKIT_DEVICE void add_fixed_point(const KeySums& sums, std::int64_t row, int column, float share,
                                    double units) {
  atomicAdd(static_cast<unsigned long long*>(sums.sums) + row * sums.width + column,
            static_cast<unsigned long long>(__double2ll_rn(share * units)));
}

/// For a row of one column.
ATTNKIT_DEVICE void add_share(const KeySums& sums, std::int64_t row, float share) {
  if (sums.mode == KeySums::Mode::kFloats) {
    atomicAdd(static_cast<float*>(sums.sums) + row, share);
  } else if (sums.mode == KeySums::Mode::kMeasure) {
    atomicMax(&sums.largest[row], size_bits(share));
  } else {
    add_fixed_point(sums, row, 0, share, units_per_one(sums, row));
  }
}

}  // namespace attnkit::gpu
