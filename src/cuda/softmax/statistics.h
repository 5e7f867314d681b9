// What the backward needs to know about each query, padded to whole tiles.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/attention/problem.h"
#include "cuda/runtime/queue.h"
#include "cuda/schedule/workload.h"
#include "cuda/softmax/row_results.h"

namespace attnkit::gpu {

/// Of one tile's rows. They stay in global memory, as few tiles have any.
struct Maxima {
  const float* values;  ///< 0 for an ordinary row
  int exist;            ///< a word, so that a main loop tests it together with its other rare case
};

/// Padding, and rows that see no key, have lse +inf and delta 0: their weights come out as 0.
/// A row whose lse is huge has its LseTerms instead: `rest` as lse, and `max` among the maxima.
template <int kRows>
struct alignas(16) TileStatistics {
  float lse[kRows];
  float delta[kRows];
  Maxima maxima;
};

/// One row of those, in base 2.
struct QueryStatistics {
  float lse = INFINITY, max = 0.0F, d_lse = 0.0F;

  /// For out . d_out.
  [[nodiscard]] ATTNKIT_HOST_DEVICE float delta(float dot) const {
    return lse == INFINITY ? 0.0F : dot - d_lse;
  }
};

/// What the forward and the caller left for each row.
struct SavedRows {
  Rows lse, d_lse;
  TermRows terms;
  float tolerance;  ///< for LseTerms::under

  static SavedRows of(const BackwardArrays& arrays);

  /// Of a row whose lse is huge.
  [[nodiscard]] ATTNKIT_HOST_DEVICE LseTerms<float> terms_of(const Sequence& sequence, int row,
                                                             int head, float whole,
                                                             float unit) const {
    const float* saved = terms.rows.at<float>(sequence, Axis::kQueries, row, head);
    return LseTerms<float>{saved[0], saved[terms.term_stride]}.under(whole, unit, tolerance);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE QueryStatistics read(const Sequence& sequence, int row,
                                                         int head, float unit) const {
    if (row >= sequence.q_len) return {};
    const float* gradient = d_lse.at<float>(sequence, Axis::kQueries, row, head);
    const float whole = *lse.at<float>(sequence, Axis::kQueries, row, head);
    if (whole == -INFINITY) return {};
    const auto [max, rest] = is_huge(whole, terms.huge) ? terms_of(sequence, row, head, whole, unit)
                                                        : LseTerms<float>{0.0F, whole};
    return {rest * std::numbers::log2e_v<float>, max, gradient != nullptr ? *gradient : 0.0F};
  }
};

struct StatisticsTable {
  float* values = nullptr;  ///< a TileStatistics for each (head, slot)
  TileSlots slots;
  bool natural_lse = false;  ///< or else in base 2
  float unit = 1.0F;         ///< of the kernel's scores: the scale, unless they are logits

  /// For `values`, which end with the maxima. A read of two tiles may start at the last.
  static std::int64_t floats_for(const TileSlots& slots, int heads) {
    return (std::int64_t{slots.count} * heads + 1) * (floats_per_tile(slots) + slots.tile_rows);
  }

  ATTNKIT_HOST_DEVICE static int floats_per_tile(const TileSlots& slots) {
    static_assert(sizeof(TileStatistics<4>) == (2 * 4 + 4) * sizeof(float));
    return 2 * slots.tile_rows + 4;
  }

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
  int* counter = nullptr;
};

/// Fastest when `arrays.out` and `arrays.d_out` have 16-bit elements and aligned rows. It runs
/// beside the workload's planner, so nothing may be queued between `make_workload` and this.
void compute_statistics(const StatisticsTable& table, const Workload& workload,
                        const BackwardArrays& arrays, const Clearing& clearing, Queue& queue);

/// A flag on the device that says whether any of `lse` is huge for gradients of this dtype.
const int* find_huge_lse(const TensorView& lse, DType dtype, Queue& queue);

/// d_sink = -sum over queries of exp(sink - lse) * delta.
void compute_sink_gradients(const StatisticsTable& table, const TensorView& sinks,
                            const TensorView& d_sinks, Queue& queue);

}  // namespace attnkit::gpu
