// One row of scores over selected keys, which a warp makes 32 at a time. Lanes share the columns of
// each key, and then hold one key's score each.
#pragma once

#include "core/attention/dropout.h"
#include "cuda/gather/gather.h"
#include "cuda/gather/key_sums.cuh"
#include "cuda/gather/walk.cuh"

namespace attnkit::gpu::general {

using Vector = float[kMaxGpuDim];

template <class Element>
class GatheredRow {
 public:
  /// A lane's key.
  struct Key {
    int index, slot;
    std::int64_t k_offset, v_offset;
    unsigned seen;  ///< the lanes that have one
  };

  struct Score {
    float logit, cap_slope;
    float kept;  ///< dropout's factor
  };

  ATTNKIT_DEVICE GatheredRow(const GatherParams& params, const ListWork& work)
      : params_(params), work_(work) {}

  ATTNKIT_DEVICE Element* in(const Rows& array) const {
    return array.at<Element>(work_.sequence, Axis::kQueries, work_.token, work_.head);
  }

  ATTNKIT_DEVICE void load(Vector& to, const Rows& array) const {
    const Element* from = in(array);
    for_each_column(array, [&](int column) { to[column] = static_cast<float>(from[column]); });
  }

  template <class Visit>
  ATTNKIT_DEVICE static void for_each_column(const Rows& array, Visit visit) {
    for (int column = lane_index(); column < array.columns; column += kWarpSize) visit(column);
  }

  /// Calls `visit(key)`. Returns whether the block table lacked a page.
  template <class Visit>
  ATTNKIT_DEVICE bool for_each_key(Visit visit) const {
    const Lists& lists = params_.lists;
    bool missed = false;
    ListWalk walk(lists, work_);
    for (StepKeys keys; walk.next(keys);) {
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        const int index = half == 0 ? keys.of[0] : keys.of[1];
        const int slot = index >= 0 ? lists.slot_of(work_.sequence, index) : -1;
        missed |= index >= 0 && slot < 0;
        visit(Key{slot >= 0 ? index : -1, slot, lists.offset_of(params_.k, work_, max(slot, 0)),
                  lists.offset_of(params_.v, work_, max(slot, 0)),
                  __ballot_sync(kAllLanes, slot >= 0)});
      }
    }
    return __any_sync(kAllLanes, missed);
  }

  /// Each lane gets the product of `vector` with its key, or with its value.
  ATTNKIT_DEVICE float dot(const Vector& vector, const Key& key, bool of_values) const {
    float own = 0.0F;
    for_each_row(key, of_values, [&](int lane, auto for_each_element) {
      float sum = 0.0F;
      for_each_element(
          [&](int column, float element) { sum = fmaf(vector[column], element, sum); });
      sum = sum_over<kWarpSize>(sum);
      if (lane == lane_index()) own = sum;
    });
    return own;
  }

  /// Adds each lane's key, or value, times its `weight`.
  ATTNKIT_DEVICE void add(Vector& sums, const Key& key, bool of_values, float weight) const {
    for_each_row(key, of_values, [&](int lane, auto for_each_element) {
      const float factor = __shfl_sync(kAllLanes, weight, lane);
      for_each_element([&](int column, float element) { sums[column] += factor * element; });
    });
  }

  /// Adds `weight * vector` to the sums of each lane's key.
  ATTNKIT_DEVICE void scatter(const KeySums& sums, const Key& key, float weight,
                              const Vector& vector, const Rows& like) const {
    const int batch = params_.lists.sequences.packed != nullptr ? 0 : work_.sequence.index;
    for (unsigned left = key.seen; left != 0; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const std::int64_t row =
          sums.first_row(batch, work_.kv_head) + __shfl_sync(kAllLanes, key.slot, lane);
      const float factor = __shfl_sync(kAllLanes, weight, lane);
      if (sums.mode == KeySums::Mode::kFloats) {
        float* to = static_cast<float*>(sums.sums) + row * sums.width;
        for_each_column(like, [&](int column) { atomicAdd(to + column, factor * vector[column]); });
      } else if (sums.mode == KeySums::Mode::kMeasure) {
        std::uint32_t largest = 0;
        for_each_column(like,
                        [&](int at) { largest = max(largest, size_bits(factor * vector[at])); });
        largest = __reduce_max_sync(kAllLanes, largest);
        if (lane_index() == 0) atomicMax(&sums.largest[row], largest);
      } else {
        const double units = units_per_one(sums, row);
        for_each_column(
            like, [&](int at) { add_fixed_point(sums, row, at, factor * vector[at], units); });
      }
    }
  }

  ATTNKIT_DEVICE Score score(const Vector& q, const Key& key) const {
    const ScoreModifiers& modifiers = params_.modifiers;
    const float scale = modifiers.scale * params_.k_scale[work_.kv_head];
    Score score{__fmul_rn(dot(q, key, false), scale), 1.0F, 1.0F};
    if (key.index < 0) return {-kInfinity, 0.0F, 0.0F};
    if (modifiers.softcap != 0.0F) {
      const float capped = tanhf(score.logit / modifiers.softcap);
      score.logit = __fmul_rn(modifiers.softcap, capped);
      score.cap_slope = 1.0F - capped * capped;
    }
    const int sequence = work_.sequence.index;
    if (modifiers.alibi_slopes.data != nullptr) {
      const float distance = abs(work_.sequence.position(work_.token) - key.index);
      score.logit =
          fmaf(-modifiers.alibi_slopes.value(sequence, work_.head), distance, score.logit);
    }
    if (const ScoreArray& bias = modifiers.bias; bias.data != nullptr) {
      score.logit += read_real<float>(bias.data, bias.dtype, offset_in(bias, key));
    }
    if (has_any(modifiers.features, Features::kDropout)) {
      const DropoutPatch patch =
          modifiers.dropout_stream(sequence, work_.head).patch(work_.token, key.index);
      const bool dropped = patch.draw(work_.token, key.index) < modifiers.dropout_threshold;
      score.kept = dropped ? 0.0F : modifiers.dropout_rescale;
    }
    return score;
  }

  ATTNKIT_DEVICE std::int64_t offset_in(const ScoreArray& array, const Key& key) const {
    return array.offset(work_.sequence.index, work_.head) + work_.token * array.query_stride +
           key.index * array.key_stride;
  }

 private:
  /// Calls `visit(lane, for_each_element)` for each lane that has a key.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_row(const Key& key, bool of_values, Visit visit) const {
    const Rows& array = of_values ? params_.v : params_.k;
    const std::int64_t step = of_values ? params_.v_step : params_.k_step;
    for (unsigned left = key.seen; left != 0; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const auto offset = __shfl_sync(kAllLanes, of_values ? key.v_offset : key.k_offset, lane);
      visit(lane, [&](auto use) {
        if (params_.stored == Stored::kLikeQueries) {
          const Element* row = static_cast<const Element*>(array.data) + offset;
          for_each_column(array, [&](int at) { use(at, static_cast<float>(row[at * step])); });
        } else {
          const auto* row = static_cast<const std::uint8_t*>(array.data) + offset;
          for_each_column(array, [&](int at) { use(at, from_bytes(row, at, step)); });
        }
      });
    }
  }

  ATTNKIT_DEVICE float from_bytes(const std::uint8_t* row, int column, std::int64_t step) const {
    if (params_.stored == Stored::kFp8) return from_float8(row[column * step]);
    if (column >= ScaledRow::kRank) {
      return read_real<float>(row + ScaledRow::kRopeAt, DType::kBFloat16,
                              column - ScaledRow::kRank);
    }
    const auto* scales = reinterpret_cast<const float*>(row + ScaledRow::kScalesAt);
    return from_float8(row[column]) * scales[column / ScaledRow::kColumnsPerScale];
  }

  const GatherParams& params_;
  const ListWork& work_;
};

}  // namespace attnkit::gpu::general
