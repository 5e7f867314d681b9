// Where a block's tile of a bias's gradient lies.
#pragma once

#include "cuda/softmax/bias_sums.h"
#include "cuda/softmax/modifiers.cuh"

namespace attnkit::gpu {

/// `to` has the plan's shape, and is fp32 or of the dtype of the queries.
template <class Element, int kQueries>
ATTNKIT_DEVICE void store_bias_sums(Accumulator<BiasSums<kQueries>::kKeys>& sums,
                                    const ScoreArray& to, const BiasSums<kQueries>& plan,
                                    const BiasTile& own, int warp_row) {
  const Sequence extent{own.sequence * plan.parts + own.part, 0, plan.rows, 0, plan.columns};
  const ScoreTile<Axis::kQueries> tile{extent, own.head, own.first_query + warp_row, own.first_key};
  with_values<Element>(to, [&](auto* values) {
    for_each_offset(sums, tile, to, [&](float sum, std::int64_t offset, bool inside) {
      if (inside) values[offset] = sum;
    });
  });
}

}  // namespace attnkit::gpu
