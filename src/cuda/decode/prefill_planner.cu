// Fills a PrefillSchedule, in one block, from lengths that only the device knows.
#include "cuda/decode/decode.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {
namespace {

using Demand = PrefillSchedule::Demand;
using Load = PrefillSchedule::Load;

constexpr int kThreads = PrefillSchedule::kCandidates * kWarpSize;
constexpr int kBucketsPerQueue = kThreads / PrefillSchedule::kQueues;

/// Counts entries in its low half and parts in its high half, so one addition places both.
using Tally = unsigned long long;

class Planner {
 public:
  ATTNKIT_DEVICE Planner(const DecodeSchedule& call, const PrefillSchedule& schedule)
      : call_(call), schedule_(schedule) {}

  /// Each warp tries one limit on the length of parts.
  ATTNKIT_DEVICE int choose_limit() const {
    __shared__ float durations[PrefillSchedule::kCandidates];
    __shared__ int limits[PrefillSchedule::kCandidates];
    int longest = 0;
    Load whole, cut;
    for_each_demand(lane_index(), kWarpSize, [&](const Sequence&, const Demand& demand) {
      longest = max(longest, demand.longest);
      PrefillSchedule::add(whole, demand, call_.kv_heads, kMaxLength);
    });
    const int warp = threadIdx.x / kWarpSize;
    const int limit =
        schedule_.limit_of(warp, max_over<kWarpSize>(longest), sum_over<kWarpSize>(whole.cost));
    for_each_demand(lane_index(), kWarpSize, [&](const Sequence&, const Demand& demand) {
      PrefillSchedule::add(cut, demand, call_.kv_heads, limit);
    });
    const Load load{sum_over<kWarpSize>(cut.cost), sum_over<kWarpSize>(cut.slots),
                    sum_over<kWarpSize>(cut.long_parts), sum_over<kWarpSize>(cut.long_cost)};
    if (lane_index() == 0) {
      durations[warp] = schedule_.duration(load, limit);
      limits[warp] = limit;
    }
    __syncthreads();
    int best = 0;
    for (int at = 1; at < PrefillSchedule::kCandidates; ++at) {
      if (durations[at] < durations[best]) best = at;
    }
    return limits[best];
  }

  /// A counting sort of the sequences, by queue and then by the length of their parts.
  ATTNKIT_DEVICE void write_plan(int limit) const {
    __shared__ Tally starts[kThreads];
    __shared__ BlockScan<Tally, kThreads> scan;
    __shared__ Tally costs[PrefillSchedule::kQueues];
    __shared__ int used_slots, urgent_parts;
    const auto for_each_entry = [&](auto visit) {
      for_each_demand(threadIdx.x, kThreads, [&](const Sequence& sequence, const Demand& demand) {
        const int parts = demand.parts(limit), count = demand.row_tiles * call_.kv_heads * parts;
        const int rank = std::int64_t{demand.longest / parts} * (kBucketsPerQueue - 1) / limit;
        const int bucket = (demand.queue() + 1) * kBucketsPerQueue - 1 - rank;
        visit(sequence, demand, count, atomicAdd(&starts[bucket], Tally(count) << 32 | 1));
      });
    };

    starts[threadIdx.x] = 0;
    if (threadIdx.x == 0) costs[0] = costs[1] = used_slots = urgent_parts = 0;
    __syncthreads();
    for_each_entry([&](const Sequence&, const Demand& demand, int count, Tally) {
      atomicAdd(&costs[demand.queue()], count * demand.cost_of_part(demand.parts(limit)));
    });
    __syncthreads();

    const auto [before, total] = scan.exclusive(starts[threadIdx.x]);
    starts[threadIdx.x] = before;
    __syncthreads();
    const float cost = fmaxf(costs[0] + costs[1], 1.0F);
    for_each_entry([&](const Sequence& sequence, const Demand& demand, int count, Tally start) {
      const int parts = demand.parts(limit);
      schedule_.entries[static_cast<int>(start)] = {sequence, static_cast<int>(start >> 32), parts,
                                                    parts > 1 ? atomicAdd(&used_slots, count) : 0};
      if (demand.queue() == PrefillSchedule::kMemoryBound &&
          2 * schedule_.blocks * demand.cost_of_part(parts) > cost) {
        atomicAdd(&urgent_parts, count);
      }
    });
    __syncthreads();

    if (threadIdx.x != kBucketsPerQueue) return;  // which has the second queue's start
    const auto second = static_cast<int>(before >> 32);
    *schedule_.plan = {
        static_cast<int>(total),
        {0, second},
        {second, static_cast<int>(total >> 32)},
        schedule_.memory_bound_blocks(costs[PrefillSchedule::kMemoryBound] / cost, urgent_parts)};
  }

 private:
  template <class Visit>
  ATTNKIT_DEVICE void for_each_demand(int rank, int threads, Visit visit) const {
#pragma unroll 1
    for (int index = rank; index < call_.queries.count; index += threads) {
      const Sequence sequence = call_.entry(index).sequence;
      const Demand demand = schedule_.demand_of(call_, sequence);
      if (demand.row_tiles > 0) visit(sequence, demand);
    }
  }

  const DecodeSchedule& call_;
  const PrefillSchedule& schedule_;
};

__global__ void __launch_bounds__(kThreads)
    prefill_planner_kernel(const __grid_constant__ DecodeSchedule call,
                           const __grid_constant__ PrefillSchedule schedule, UnitParts* records) {
  pdl_launch_dependents();
  for (int slot = threadIdx.x; slot < schedule.slots; slot += kThreads) records[slot].count = 0;
  const Planner planner(call, schedule);
  planner.write_plan(planner.choose_limit());
  pdl_wait();  // keeps the next kernel behind the check of the sequences
}

}  // namespace

void plan_prefill_batch(const DecodeParams& params, const PrefillSchedule& schedule, Queue& queue) {
  // It reads nothing that the check writes, so the two run side by side.
  queue.launch(prefill_planner_kernel,
               {.blocks = 1, .threads = kThreads, .pdl = params.schedule.faulty != nullptr},
               params.schedule, schedule, params.partials.records);
}

}  // namespace attnkit::gpu
