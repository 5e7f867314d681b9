// The merge as a kernel of its own. Whoever stands for a part merges an equal share of the unit's
// output, so the work is even however the cuts fall.
#include "cuda/decode/merge.cuh"

#include <algorithm>

#include "cuda/decode/share.cuh"
#include "cuda/runtime/element_types.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kMostThreads = 512;

template <class Element>
__global__ void __launch_bounds__(kMostThreads)
    merge_parts_kernel(const __grid_constant__ DecodeParams params, bool repeats_schedule) {
  const DecodeSchedule& schedule = params.schedule;
  const auto merge = [&](const UnitParts& parts, int part) {
    if (parts.count <= 1 || part >= parts.count) return;
    const int runs = runs_of(params, parts.unit), share = ceil_div(runs, parts.count);
    merge_runs<Element, 4>(params, parts, {part * share, min((part + 1) * share, runs)},
                           threadIdx.x, blockDim.x, [] { pdl_wait(); });
  };
  if (repeats_schedule) {
    schedule.for_each_segment<true>(blockIdx.x, find_plain_share(schedule, blockIdx.x),
                                    [&](const Segment& of) { merge(of.parts, of.part); });
    // One block's wait keeps later work behind the decode kernel.
    if (blockIdx.x == 0) pdl_wait();
    return;
  }
  const int* used = params.partials.used_slots;
  const int slots = used != nullptr ? __ldcg(used) : params.partials.slots;
  if (blockIdx.x < max(slots, 1)) pdl_wait();
#pragma unroll 1
  for (int slot = blockIdx.x; slot < slots; slot += gridDim.x) {
    const UnitParts parts = params.partials.records[schedule.record_of_slot(slot)];
    if (parts.count > 1) merge(parts, parts.part_in(slot));
  }
}

}  // namespace

void merge_parts(const DecodeParams& params, DType dtype, bool runs_beside, Queue& queue) {
  const DecodeSchedule& schedule = params.schedule;
  const PartialResults& partials = params.partials;
  // The largest share is one of two.
  const int threads = round_up(partials.rows * partials.runs_per_row / 2, kWarpSize);
  const bool repeats_schedule = runs_beside && schedule.is_plain();
  with_element(dtype, [&]<class Element>(Element) {
    queue.launch(merge_parts_kernel<Element>,
                 {.blocks = schedule.fixed_parts > 0 ? partials.slots : partials.slots / 2,
                  .threads = std::clamp(threads, kWarpSize, kMostThreads),
                  .pdl = true},
                 params, repeats_schedule);
  });
}

}  // namespace attnkit::gpu
