// States and weights have no bounds, and fp16 has a narrow range. So what is rounded to fp16 is
// first divided by a unit: a power of two that brings its largest number near the top of that
// range. bf16 has the range of fp32, and compiles all of this away.
#pragma once

#include "cuda/ptx/fragment.cuh"

namespace attnkit::gpu {

ATTNKIT_DEVICE PerRow operator*(PerRow a, PerRow b) {
  return {a.of[0] * b.of[0], a.of[1] * b.of[1]};
}
ATTNKIT_DEVICE PerRow operator*(float a, PerRow b) { return PerRow{a, a} * b; }

namespace linear {

struct Unit {
  float size = 1.0F, inverse = 1.0F;

  /// Brings `largest` into [2^14, 2^15). The smallest unit leaves room in fp32 for what else is
  /// divided by it.
  ATTNKIT_DEVICE static Unit for_half(float largest) {
    constexpr int kMantissaBits = 23, kBias = 127, kTop = 14, kSmallest = -40;
    const int exponent = max((__float_as_int(largest) >> kMantissaBits) - kBias - kTop, kSmallest);
    return {__int_as_float((kBias + exponent) << kMantissaBits),
            __int_as_float((kBias - exponent) << kMantissaBits)};
  }
};

/// For a thread's two rows.
struct RowUnits {
  Unit of[2];

  ATTNKIT_DEVICE PerRow sizes() const { return {of[0].size, of[1].size}; }
  ATTNKIT_DEVICE PerRow inverses() const { return {of[0].inverse, of[1].inverse}; }
};

/// Divides each row by its unit. The whole warp calls this.
template <class Element, int kColumns>
ATTNKIT_DEVICE RowUnits fit_rows(Accumulator<kColumns>& tile) {
  RowUnits units;
  if constexpr (std::is_same_v<Element, __half>) {
    float largest[2][2] = {};  // two for each row, so that fewer steps wait for one another
    tile.for_each([&](float value, int half, int column) {
      largest[half][column % 2] = fmaxf(largest[half][column % 2], fabsf(value));
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      units.of[half] =
          Unit::for_half(max_over<kLanesPerRow>(fmaxf(largest[half][0], largest[half][1])));
    }
    tile *= units.inverses();
  }
  return units;
}

/// The units of a shared tile's rows, which are the columns of a product with it.
template <class Element, int kRows>
class SharedUnits {
 public:
  /// For a warp whose rows start at `first_row`.
  ATTNKIT_DEVICE void set(int first_row, PerRow sizes) {
    if (!kExist || thread_column() != 0) return;
    float* own = &sizes_[0].x + first_row + thread_row();
    own[0] = sizes.of[0], own[8] = sizes.of[1];
  }

  ATTNKIT_DEVICE void multiply_columns(Accumulator<kRows>& product) const {
    if (!kExist) return;
    product.for_each([&](float& value, int, int column) {
      const float2 pair = sizes_[(thread_column() + column - column % 2) / 2];
      value *= column % 2 == 0 ? pair.x : pair.y;
    });
  }

 private:
  static constexpr bool kExist = std::is_same_v<Element, __half>;

  float2 sizes_[kRows / 2];
};

}  // namespace linear
}  // namespace attnkit::gpu
