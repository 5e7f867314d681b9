// The split-KV merge joins the parts of the units that were cut. Whoever stands for a part merges
// an equal share of the unit's output, so the work is even however the cuts fall.
#include <algorithm>

#include "cuda/decode/decode.h"
#include "cuda/decode/share.cuh"
#include "cuda/runtime/element_types.cuh"
#include "cuda/softmax/partial.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kMostThreads = 512;
/// A lane reads so many parts at once, as the time goes into waiting for memory.
constexpr int kBatch = 4;

/// Writes the first `count` elements of a run, or all of it.
template <class Element>
ATTNKIT_DEVICE void store_within(const Run& run, Element* to, int count) {
  if (count >= Run::kLength && reinterpret_cast<std::uintptr_t>(to) % 16 == 0) return run.store(to);
#pragma unroll
  for (int i = 0; i < Run::kLength; ++i) {
    if (i < count) to[i] = static_cast<Element>(run.values[i]);
  }
}

/// Each group of `lanes` neighbours shares the parts of one run.
ATTNKIT_DEVICE PartialRun merge_run(const PartialResults& partials, const UnitParts& parts, int row,
                                    int column, int lanes) {
  PartialRun merged;
#pragma unroll 1
  for (int first = lane_index() & (lanes - 1); first < parts.count; first += kBatch * lanes) {
    Run outs[kBatch];
    LseTerms<float> lses[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int part = first + i * lanes;
      lses[i].rest = -kInfinity;
      if (part >= parts.count) continue;
      const std::int64_t at = std::int64_t{parts.slot(part)} * partials.rows + row;
      outs[i] = Run::load(partials.out + at * partials.width + column);
      lses[i] = partials.lse[at];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) merged.absorb(PartialRun::of(outs[i], lses[i]));
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    merged.absorb(merged.of_lane(lane_index() ^ distance));
  }
  return merged;
}

/// Waits for the decode kernel as late as it can.
template <class Element>
ATTNKIT_DEVICE void merge_share(const DecodeParams& params, const UnitParts& parts, int part,
                                int dim, const Divisor& runs_per_row) {
  const PartialResults& partials = params.partials;
  const Sequence& sequence = parts.unit.sequence;
  const int runs = min(partials.rows, params.rows_from(parts.unit)) * runs_per_row;
  const int share = ceil_div(runs, parts.count), end = min((part + 1) * share, runs);
  const int lane_bits = min(32 - __clz((parts.count - 1) / kBatch), 5), lanes = 1 << lane_bits;

#pragma unroll 1
  for (int first = part * share; first < end; first += blockDim.x >> lane_bits) {
    const int own = first + (threadIdx.x >> lane_bits), run = min(own, end - 1);
    const int row = run / runs_per_row, column = run % runs_per_row * Run::kLength;
    const auto [token, head] = params.query_of(parts.unit, row);
    Element* out = params.out.at<Element>(sequence, Axis::kQueries, token, head) + column;
    const float sink = params.sinks.data != nullptr ? params.sinks[head] : -kInfinity;

    pdl_wait();
    PartialRun merged = merge_run(partials, parts, row, column, lanes);
    if (own >= end || (lane_index() & (lanes - 1)) != 0) continue;
    const float max_logit = max_logit_of(merged.max, merged.sum);
    merged.absorb(PartialRun::of(Run{}, sink));
    store_within(merged.out(), out, dim - column);
    if (column == 0) params.results.store({merged.lse(), max_logit}, sequence, token, head);
  }
}

template <class Element>
__global__ void __launch_bounds__(kMostThreads)
    merge_parts_kernel(const __grid_constant__ DecodeParams params, int dim, Divisor runs_per_row,
                       bool repeats_schedule) {
  const DecodeSchedule& schedule = params.schedule;
  const auto merge = [&](const UnitParts& parts, int part) {
    if (parts.count > 1 && part < parts.count)
      merge_share<Element>(params, parts, part, dim, runs_per_row);
  };
  if (repeats_schedule) {
    schedule.for_each_segment<true>(blockIdx.x, find_plain_share(schedule, blockIdx.x),
                                    [&](const Segment& of) { merge(of.parts, of.part); });
    // One block's wait keeps later work behind the decode kernel.
    if (blockIdx.x == 0) pdl_wait();
    return;
  }
  pdl_wait();
#pragma unroll 1
  for (int slot = blockIdx.x; slot < schedule.slots(); slot += gridDim.x) {
    const UnitParts parts = params.partials.records[schedule.record_of_slot(slot)];
    if (parts.count > 1) merge(parts, parts.part_in(slot));
  }
}

}  // namespace

void merge_parts(const DecodeParams& params, DType dtype, int dim, bool runs_beside, Queue& queue) {
  const DecodeSchedule& schedule = params.schedule;
  const int runs_per_row = params.partials.width / Run::kLength;
  // The largest share is one of two.
  const int threads = round_up(params.partials.rows * runs_per_row / 2, kWarpSize);
  with_element(dtype, [&]<class Element>(Element) {
    queue.launch(merge_parts_kernel<Element>,
                 {.blocks = schedule.fixed_parts > 0 ? schedule.slots() : schedule.blocks(),
                  .threads = std::clamp(threads, kWarpSize, kMostThreads),
                  .pdl = true},
                 params, dim, Divisor(runs_per_row), runs_beside && schedule.is_plain());
  });
}

}  // namespace attnkit::gpu
