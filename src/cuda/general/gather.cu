// Attention over selected keys in any dtype, head dims and layout, with every modifier. A warp takes
// one head of one token, and 32 of its keys at a time. Lanes share the columns of each key, and then
// hold one key's score each. No tensor core is used.
#include "cuda/gather/gather.h"

#include <cfloat>

#include "core/attention/dropout.h"
#include "cuda/gather/key_sums.cuh"
#include "cuda/gather/walk.cuh"
#include "cuda/general/attention.h"
#include "cuda/runtime/element_types.cuh"

namespace attnkit::gpu::general {
namespace {

constexpr int kWarps = 4;

using Vector = float[kMaxGpuDim];

/// One row of scores.
template <class Element>
class Row {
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

  ATTNKIT_DEVICE Row(const GatherParams& params, const ListWork& work)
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
    for_each_step(lists, work_, [&](StepKeys keys, bool) {
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        const int index = half == 0 ? keys.of[0] : keys.of[1];
        const int slot = index >= 0 ? lists.slot_of(work_.sequence, index) : -1;
        missed |= index >= 0 && slot < 0;
        visit(Key{slot >= 0 ? index : -1, slot, lists.offset_of(params_.k, work_, max(slot, 0)),
                  lists.offset_of(params_.v, work_, max(slot, 0)),
                  __ballot_sync(kAllLanes, slot >= 0)});
      }
    });
    return __any_sync(kAllLanes, missed);
  }

  /// Each lane gets the product of `vector` with its key, or with its value.
  ATTNKIT_DEVICE float dot(const Vector& vector, const Key& key, bool of_values) const {
    float own = 0.0F;
    for_each_row(key, of_values, [&](int lane, auto for_each_element) {
      float sum = 0.0F;
      for_each_element([&](int column, float element) { sum = fmaf(vector[column], element, sum); });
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
  ATTNKIT_DEVICE void scatter(const KeySums& sums, const Key& key, float weight, const Vector& vector,
                              const Rows& like) const {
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
        for_each_column(like, [&](int at) { largest = max(largest, size_bits(factor * vector[at])); });
        largest = __reduce_max_sync(kAllLanes, largest);
        if (lane_index() == 0) atomicMax(&sums.largest[row], largest);
      } else {
        const double units = units_per_one(sums, row);
        for_each_column(like, [&](int at) { add_fixed_point(sums, row, at, factor * vector[at], units); });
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
      score.logit = fmaf(-modifiers.alibi_slopes.value(sequence, work_.head), distance, score.logit);
    }
    if (const ScoreArray& bias = modifiers.bias; bias.data != nullptr) {
      score.logit += read_real<float>(bias.data, bias.dtype, offset_in(bias, key));
    }
    if (modifiers.dropout_threshold != 0) {
      const std::uint64_t seed =
          modifiers.seed + (modifiers.seed_offset != nullptr ? *modifiers.seed_offset : 0);
      const auto [draws] = dropout_patch(seed, sequence, work_.head, work_.token & ~8, key.index & ~8);
      const auto of_row = [&](int far) { return work_.token & 8 ? draws[1][far] : draws[0][far]; };
      const bool dropped = (key.index & 8 ? of_row(1) : of_row(0)) < modifiers.dropout_threshold;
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
      return read_real<float>(row + ScaledRow::kRopeAt, DType::kBFloat16, column - ScaledRow::kRank);
    }
    const auto* scales = reinterpret_cast<const float*>(row + ScaledRow::kScalesAt);
    return from_float8(row[column]) * scales[column / ScaledRow::kColumnsPerScale];
  }

  const GatherParams& params_;
  const ListWork& work_;
};

/// Its token is negative if the warp has nothing to do.
ATTNKIT_DEVICE ListWork own_work(const GatherParams& params) {
  const int number = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  return number < params.works() ? params.lists.work(number) : ListWork{.token = -1};
}

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    gather_forward_kernel(const __grid_constant__ GatherParams params) {
  __shared__ Vector vectors[kWarps][2];
  auto& [q, out] = vectors[threadIdx.x / kWarpSize];
  const ListWork work = own_work(params);
  if (work.token < 0) return;
  const Row<Element> row(params, work);
  row.load(q, params.q);
  row.for_each_column(params.v, [&](int column) { out[column] = 0.0F; });

  float max = -FLT_MAX, sum = 0.0F;
  const auto raise = [&](float top) {
    if (top <= max) return;
    const float rescale = expf(max - top);
    row.for_each_column(params.v, [&](int column) { out[column] *= rescale; });
    sum *= rescale;
    max = top;
  };
  const bool missed_a_page = row.for_each_key([&](const auto& key) {
    const auto score = row.score(q, key);
    raise(fmaxf(max_over<kWarpSize>(score.logit), max));
    const float weight = expf(score.logit - max);
    sum += sum_over<kWarpSize>(weight);
    row.add(out, key, true, weight * score.kept);
  });

  if (missed_a_page || work.faulty) sum = NAN;
  const float max_logit = max_logit_of(max, sum);
  const bool whole = params.lists.parts == 1;
  if (const float sink = params.sinks.data != nullptr && whole ? params.sinks[work.head] : -kInfinity;
      sink != -kInfinity) {
    raise(sink);
    sum += expf(sink - max);
  }
  const float factor = sum == 0.0F ? 0.0F : params.v_scale[work.kv_head] / sum;
  const LseTerms<float> terms{sum == 0.0F ? 0.0F : max, logf(sum)};
  if (!whole) {
    const std::int64_t at = params.partial_row(work, 0);
    float* to = params.partials.out + at * params.partials.width;
    row.for_each_column(params.v, [&](int column) { to[column] = out[column] * factor; });
    params.partials.lse[at] = terms;
    return;
  }
  Element* to = row.in(params.out);
  row.for_each_column(params.v, [&](int at) { to[at] = static_cast<Element>(out[at] * factor); });
  params.results.store({terms.max + terms.rest, max_logit}, work.sequence, work.token, work.head);
  if (auto* saved = params.terms.rows.at<float>(work.sequence, Axis::kQueries, work.token, work.head)) {
    saved[0] = terms.max;
    saved[params.terms.term_stride] = terms.rest;
  }
}

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    gather_backward_kernel(const __grid_constant__ GatherParams params, const KeySums dk,
                           const KeySums dv) {
  __shared__ Vector vectors[kWarps][3];
  auto& [q, d_out, dq] = vectors[threadIdx.x / kWarpSize];
  const ListWork work = own_work(params);
  if (work.token < 0) return;
  const Row<Element> row(params, work);
  row.load(q, params.q);
  row.load(d_out, params.d_out);
  row.for_each_column(params.q, [&](int column) { dq[column] = 0.0F; });
  const RowStatistics statistics = params.statistics_of(work, 0);

  row.for_each_key([&](const auto& key) {
    const auto score = row.score(q, key);
    const float weight = expf(score.logit - statistics.max - statistics.lse);
    const float d_logit = weight * (score.kept * row.dot(d_out, key, true) - statistics.delta);
    if (const ScoreArray& d_bias = params.modifiers.d_bias; d_bias.data != nullptr && key.index >= 0) {
      atomicAdd(static_cast<float*>(d_bias.data) + row.offset_in(d_bias, key), d_logit);
    }
    const float d_product = d_logit * score.cap_slope * params.modifiers.scale;
    row.add(dq, key, false, d_product);
    row.scatter(dk, key, d_product, q, params.q);
    row.scatter(dv, key, weight * score.kept, d_out, params.d_out);
  });
  Element* to = row.in(params.out);
  row.for_each_column(params.q, [&](int column) { to[column] = static_cast<Element>(dq[column]); });
}

Queue::Grid grid_of(const GatherParams& params) {
  return {ceil_div(params.lists.works(), kWarps), kWarps * kWarpSize};
}

void launch_forward(const GatherParams& params, DType dtype, const TensorView&, const TensorView&,
                    Queue& queue) {
  with_element(dtype, [&]<class Element>(Element) {
    queue.launch(gather_forward_kernel<Element>, grid_of(params), params);
  });
}

constexpr GatherKernel kKernel{.rows_per_work = 1,
                               .works_per_multiprocessor = 32,
                               .forward = launch_forward,
                               .any_layout = true,
                               .makes_logits = true};

}  // namespace

void gather_forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  gpu::gather_forward(kKernel, problem, arrays, queue);
}

void gather_from_cache(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  gpu::gather_forward(kKernel, problem, arrays, queue);
}

void gather_backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue) {
  GatherBackward(kKernel, problem, arrays, false, queue)
      .run(KeySums::Layout::kInOrder, [&](const GatherParams& params, const KeySums& dk, const KeySums& dv) {
        with_element(problem.q.dtype, [&]<class Element>(Element) {
          queue.launch(gather_backward_kernel<Element>, grid_of(params), params, dk, dv);
        });
      });
}

}  // namespace attnkit::gpu::general
