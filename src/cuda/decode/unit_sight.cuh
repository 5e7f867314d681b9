// What the rows of a unit see under a mask, worked out as they go by. A whole warp asks.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/ptx/instructions.cuh"

namespace attnkit::gpu {

class UnitSight {
 public:
  ATTNKIT_DEVICE UnitSight(const DecodeParams& params, const Unit& unit, int unit_rows)
      : params_(params), unit_(unit), rows_(min(params.rows_from(unit), unit_rows)) {}

  /// Bit n says whether any row sees key `32 * word + n`.
  ATTNKIT_DEVICE std::uint32_t bits(int word) const {
    std::uint32_t seen = 0;
    for_each_own_row(
        [&](int head, int token) { seen |= mask().bits(sequence(), head, token, word); });
    return __reduce_or_sync(kAllLanes, seen);
  }

  /// Calls `visit(first_cell, coverage)` in rising order, and skips keys that no row sees.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_coverage(Visit visit) const {
    for (int key = next_visible(0); key < sequence().k_len; key = next_visible(key)) {
      const int first_cell = key / kKeysPerCoverage * kCellsPerCoverage;
      Coverage cells{0, ~0U};
      for_each_own_row([&](int head, int token) {
        const Coverage own = mask().coverage(sequence(), head, token, first_cell);
        cells = {cells.any | own.any, cells.all & own.all};
      });
      visit(first_cell, Coverage{__reduce_or_sync(kAllLanes, cells.any),
                                 __reduce_and_sync(kAllLanes, cells.all)});
      key = (first_cell + kCellsPerCoverage) * kKeysPerCell;
    }
  }

 private:
  ATTNKIT_DEVICE const MaskProgram& mask() const { return params_.mask; }
  ATTNKIT_DEVICE const Sequence& sequence() const { return unit_.sequence; }

  ATTNKIT_DEVICE int next_visible(int key) const {
    int next = kMaxLength;
    for_each_own_row([&](int head, int token) {
      next = min(next, mask().next_visible(sequence(), head, token, key));
    });
    return __reduce_min_sync(kAllLanes, next);
  }

  /// One row stands for its token's others if all heads have the same mask.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_own_row(Visit visit) const {
    const int stride = params_.mask_varies_by_head ? 1 : int{params_.schedule.group};
#pragma unroll 1
    for (int row = unhoisted_thread() % kWarpSize * stride; row < rows_ + stride - 1;
         row += kWarpSize * stride) {
      const auto [token, head] = params_.query_of(unit_, min(row, rows_ - 1));
      visit(head, token);
    }
  }

  const DecodeParams& params_;
  const Unit& unit_;
  int rows_;
};

}  // namespace attnkit::gpu
