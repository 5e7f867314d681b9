// The log-sum-exp of a row with huge scores. One float cannot hold max + log(sum) there, so the
// weights that a backward made from it would not be the forward's, nor add up to 1.
#pragma once

#include <cfloat>

#include "attnkit/tensor.h"
#include "core/host_device.h"

namespace attnkit {

/// From this size on, the rounding of an lse would show in gradients of the given dtype.
constexpr float huge_lse(DType dtype) {
  return dtype == DType::kFloat64 ? 0x1p20F : dtype == DType::kFloat32 ? 0x1p8F : 0x1p11F;
}

/// A row that sees no key has lse -inf, which is not huge.
template <class Real>
ATTNKIT_HOST_DEVICE bool is_huge(Real lse, float limit) {
  const Real size = lse < 0 ? -lse : lse;
  return size >= limit && size * 0 == 0;
}

/// A key's weight is exp(unit * (score - max) - rest). The kernel that made the terms chooses the
/// unit of its scores, and only a kernel that rounds its scores alike can use them.
template <class Real>
struct alignas(2 * sizeof(Real)) LseTerms {
  Real max = 0, rest = 0;

  /// The terms under an `lse` that may also cover other keys, as in ring attention. One that is
  /// within a relative `tolerance` of these terms' own covers nothing more.
  [[nodiscard]] ATTNKIT_HOST_DEVICE LseTerms under(Real lse, Real unit, Real tolerance) const {
    const Real whole_rest = lse - max * unit;
    const bool covers_more = whole_rest - rest > tolerance * (lse < 0 ? -lse : lse);
    return {max, covers_more ? whole_rest : rest};
  }
};

/// Two roundings of one lse differ by less than this many epsilons, or by less than the second
/// number if two kernels summed its scores in different orders.
inline constexpr int kSameKernelEpsilons = 2, kOtherKernelEpsilons = 32;

}  // namespace attnkit
