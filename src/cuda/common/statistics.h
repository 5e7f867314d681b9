// What the backward needs to know about each query, padded to whole tiles.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/common/queue.h"
#include "cuda/common/tiling.h"

namespace attnkit::gpu {

/// Padding, and rows that see no key, have lse +inf and delta 0: their weights come out as 0.
template <int kRows>
struct alignas(16) TileStatistics {
  float lse[kRows];  ///< in base 2, or natural under score modifiers
  float delta[kRows];
};

struct StatisticsTable {
  float* values = nullptr;  ///< a TileStatistics for each (head, slot)
  TileSlots slots;

  [[nodiscard]] ATTNKIT_HOST_DEVICE int index_of(const Sequence& sequence, int head,
                                                 int row) const {
    return head * slots.count + slots.first_of(sequence) + row / slots.tile_rows;
  }

  template <int kRows>
  [[nodiscard]] ATTNKIT_HOST_DEVICE const TileStatistics<kRows>& tile(int index) const {
    return reinterpret_cast<const TileStatistics<kRows>*>(values)[index];
  }
};

/// Memory that the same launch fills with zeros, since the backward adds into it.
struct Clearing {
  float* per_tile = nullptr;  ///< `floats_per_tile` for each (head, slot)
  int floats_per_tile = 0;
  int* counters = nullptr;  ///< if any, one for each (head, slot), and one more
};

/// Fastest when `arrays.out` and `arrays.d_out` have 16-bit elements and aligned rows.
void compute_statistics(const StatisticsTable& table, const SequenceTable& sequences,
                        const BackwardArrays& arrays, bool natural_lse, const Clearing& clearing,
                        Queue& queue);

/// d_sink = -sum over queries of exp(sink - lse) * delta.
void compute_sink_gradients(const StatisticsTable& table, bool natural_lse, const TensorView& sinks,
                            const TensorView& d_sinks, Queue& queue);

}  // namespace attnkit::gpu
