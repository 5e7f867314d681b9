// Attention for few queries. The query heads of a GQA group are rows of one tile, so they share
// each read of the cache, and the keys are split over all blocks.
#include "cuda/decode/rows.cuh"
#include "cuda/decode/share.cuh"
#include "cuda/decode/unit_sight.cuh"
#include "cuda/portable/general/attend.cuh"
#include "cuda/portable/general/attention.h"

namespace attnkit::gpu::general {
namespace {

static_assert(kUnitRows == kTileRows && kDecodeKeys == kTileRows);

struct DecodeArrays {
  Operands operands;  ///< the batch axis of k and v counts pages
  Matrix out, partial_out;
};

/// Keys that no row of the unit sees are not read, as their slots and table entries may hold
/// anything.
template <class Element, bool kMasked>
class CacheRoute {
 public:
  static constexpr bool kConverts = !std::is_same_v<Element, float>;

  struct Step : PassingTile {
    int at = 0;  ///< among the segment's tiles
  };

  ATTNKIT_DEVICE CacheRoute(const DecodeParams& params, const Segment& segment)
      : params_(params), segment_(segment) {
    const auto [token, head] = params.query_of(unit(), lane_row());
    query_ = Place::of(unit().sequence, Axis::kQueries, token, head);
  }

  ATTNKIT_DEVICE Step start() const { return step_at(segment_.tiles.begin); }
  ATTNKIT_DEVICE Step after(Step step) const { return step_at(step.at + 1); }
  ATTNKIT_DEVICE Place kept_place(int = 0) const { return query_; }

  ATTNKIT_DEVICE Place passing_place(Step step) {
    const int key = step.first + lane_row();
    if (!is_seen(key)) return {};
    const CacheIndex& cache = params_.schedule.cache;
    const int page = cache.page(unit().sequence.index, key / params_.schedule.page_size);
    missed_a_page_ |= page < 0;
    return {page, key % params_.schedule.page_size, unit().kv_head};
  }

  /// The whole block asks.
  ATTNKIT_DEVICE bool missed_a_page() const { return __syncthreads_or(missed_a_page_); }

 private:
  ATTNKIT_DEVICE const Unit& unit() const { return segment_.parts.unit; }

  ATTNKIT_DEVICE Step step_at(int at) const {
    return at < segment_.tiles.end ? Step{{params_.schedule.first_key<!kMasked>(segment_, at)}, at}
                                   : Step{};
  }

  /// A warp's keys lie in one word of the mask.
  ATTNKIT_DEVICE bool is_seen(int key) const {
    if (!kMasked) return segment_.keys.contains(key);
    return UnitSight(params_, unit(), kUnitRows).bits(key / kKeysPerWord) >> key % kKeysPerWord & 1;
  }

  const DecodeParams& params_;
  const Segment& segment_;
  Place query_;
  bool missed_a_page_ = false;
};

template <class Element, bool kMasked>
ATTNKIT_DEVICE void decode_segment(const DecodeParams& params, const DecodeArrays& arrays,
                                   const Segment& segment, Range slab) {
  constexpr bool kExact = std::is_same_v<Element, float>;
  const DecodeRows<> rows(params, segment, warp_row());
  const auto scaling = rows.scaling();
  CacheRoute<Element, kMasked> route(params, segment);
  OnlineSoftmax softmax(1.0F);
  auto out = attend<Element>(arrays.operands, route, slab, [&](Scores& scores, auto step) {
    rows.to_logits<kExact>(scores, scaling, step.first);
    rows.hide<!kMasked>(scores, step.first);
    return softmax.absorb<kExact>(scores);
  });

  const auto result = rows.conclude(softmax, route.missed_a_page());
  out *= result.normaliser;
  const bool whole = segment.parts.count == 1;
  const int slot = segment.parts.slot(segment.part),
            own_rows = params.rows_from(segment.parts.unit);
  const Matrix& target = whole ? arrays.out : arrays.partial_out;
  const Place place =
      whole || lane_row() >= own_rows ? route.kept_place() : Place{slot, lane_row()};
  Workspace<Element>::of_block().store(out, target, target.row(place), slab);
  rows.write_row_results(result);
}

template <class Element, bool kMasked>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    decode_kernel(const __grid_constant__ DecodeParams params,
                  const __grid_constant__ DecodeArrays arrays) {
  using Finder = ShareFinder<kThreads>;
  __shared__ alignas(Finder) char memory[sizeof(Finder)];
  const DecodeSchedule::Share& share =
      reinterpret_cast<Finder*>(memory)->find(params.schedule, blockIdx.x);
  for_each_own_segment(params, blockIdx.x, share, threadIdx.x == 0, [&](const Segment& segment) {
#pragma unroll 1
    for (int first = 0; first < arrays.out.columns; first += kForwardSlab<Element>) {
      decode_segment<Element, kMasked>(params, arrays, segment,
                                       slab_at<kForwardSlab<Element>>(first, arrays.out));
    }
  });
}

Matrix contiguous_rows(const Rows& rows, DType dtype, int columns) {
  const int size = size_of(dtype);
  return {static_cast<char*>(rows.data),
          rows.batch_stride * size,
          rows.row_stride * size,
          rows.head_stride * size,
          size,
          columns,
          dtype};
}

}  // namespace

DecodePlanning plan_decode(const AttentionProblem& problem, Queue& queue) {
  const auto launch = [&](const DecodeParams& params, const TensorView& k, const TensorView& v) {
    const PartialResults& partials = params.partials;
    const Rows partial_rows{partials.out, std::int64_t{partials.rows} * partials.width,
                            partials.width};
    const DecodeArrays arrays{{{Matrix::of(problem.q)}, {Matrix::of(k), {}, Matrix::of(v)}},
                              contiguous_rows(params.out, problem.q.dtype, problem.v_dim()),
                              contiguous_rows(partial_rows, DType::kFloat32, problem.v_dim())};
    with_element(problem.q.dtype, [&]<class Element>(Element) {
      const auto kernel =
          params.mask.step_count > 0 ? decode_kernel<Element, true> : decode_kernel<Element, false>;
      queue.launch(kernel, grid_of(params.schedule.blocks()), params, arrays);
    });
  };
  return {queue.info().multiprocessors * kBlocksPerMultiprocessor, launch, /*any_layout=*/true};
}

}  // namespace attnkit::gpu::general
