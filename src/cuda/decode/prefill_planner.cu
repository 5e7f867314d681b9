// Fills a PrefillSchedule, in one block, from lengths that only the device knows. Most of its time
// goes into fetching its code, so each sequence's demand is worked out in one place and kept.
#include "cuda/decode/decode.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {
namespace {

using Demand = PrefillSchedule::Demand;
using Load = PrefillSchedule::Load;
using Request = PrefillSchedule::Request;

constexpr int kThreads = PrefillSchedule::kCandidates * kWarpSize;
constexpr int kBucketsPerQueue = kThreads / PrefillSchedule::kQueues;

struct Choice {
  int limit;
  float cost, memory_bound_cost;
};

class Planner {
 public:
  ATTNKIT_DEVICE Planner(const DecodeSchedule& call, const PrefillSchedule& schedule)
      : call_(call), schedule_(schedule) {
#pragma unroll 1
    for (int index = threadIdx.x; index < call.queries.count; index += kThreads) {
      const Sequence sequence = call.entry(index).sequence;
      schedule.requests[index] = {sequence, schedule.demand_of(call, sequence)};
    }
    __syncthreads();
  }

  /// Each warp tries one limit on the length of parts.
  ATTNKIT_DEVICE const Choice& choose_limit() const {
    __shared__ Choice choices[PrefillSchedule::kCandidates];
    __shared__ float durations[PrefillSchedule::kCandidates];
    int longest = 0;
    float whole_cost = 0.0F;
    for_each_demand(lane_index(), kWarpSize, [&](int, const Demand& demand) {
      longest = max(longest, demand.longest);
      whole_cost += demand.row_tiles * call_.kv_heads * demand.cost_of_part(1);
    });
    const int warp = threadIdx.x / kWarpSize;
    const int limit = schedule_.limit_of(warp, __reduce_max_sync(kAllLanes, longest),
                                         sum_over<kWarpSize>(whole_cost));
    Load cut;
    for_each_demand(lane_index(), kWarpSize, [&](int, const Demand& demand) {
      PrefillSchedule::add(cut, demand, call_.kv_heads, limit);
    });
    for (float* sum :
         {&cut.cost, &cut.memory_bound_cost, &cut.slots, &cut.long_parts, &cut.long_cost}) {
      *sum = sum_over<kWarpSize>(*sum);
    }
    if (lane_index() == 0) {
      choices[warp] = {limit, fmaxf(cut.cost, 1.0F), cut.memory_bound_cost};
      durations[warp] = schedule_.duration(cut, limit);
    }
    __syncthreads();
    // Positive floats compare as their bits do.
    const int own = __float_as_int(durations[lane_index() % PrefillSchedule::kCandidates]);
    return choices[__ffs(__ballot_sync(kAllLanes, own == __reduce_min_sync(kAllLanes, own))) - 1];
  }

  /// A counting sort of the sequences that have work, by queue and then by the length of their
  /// parts. Returns their number.
  ATTNKIT_DEVICE int sort(int limit) const {
    __shared__ int starts[kThreads];
    starts[threadIdx.x] = 0;
    int count = 0;
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      __syncthreads();
      for_each_demand(threadIdx.x, kThreads, [&](int index, const Demand& demand) {
        const float share = rough_ratio(rough_ratio(demand.longest, demand.parts(limit)), limit);
        const int rank = min(static_cast<int>(share * kBucketsPerQueue), kBucketsPerQueue - 1);
        const int at = atomicAdd(&starts[(demand.queue() + 1) * kBucketsPerQueue - 1 - rank], 1);
        if (pass == 1) schedule_.requests[at].sorted = index;
      });
      __syncthreads();
      if (pass == 1) break;
      const auto [before, total] = scan().exclusive(starts[threadIdx.x]);
      starts[threadIdx.x] = before, count = total;
    }
    return count;
  }

  ATTNKIT_DEVICE void write_plan(const Choice& choice, int entries) const {
    __shared__ int used_slots, urgent_parts, memory_bound_parts;
    if (threadIdx.x == 0) used_slots = urgent_parts = memory_bound_parts = 0;
    int numbers = 0;
#pragma unroll 1
    for (int first = 0; first < entries; first += kThreads) {
      const int at = first + threadIdx.x;
      const Request request = schedule_.requests[schedule_.requests[min(at, entries - 1)].sorted];
      const Demand& demand = request.demand;
      const int parts = demand.parts(choice.limit);
      const int count = at < entries ? demand.row_tiles * call_.kv_heads * parts : 0;
      const auto [before, total] = scan().exclusive(count);
      if (count > 0) {
        schedule_.entries[at] = {request.sequence, numbers + before, parts,
                                 parts > 1 ? atomicAdd(&used_slots, count) : 0};
      }
      if (demand.queue() == PrefillSchedule::kMemoryBound) {
        atomicAdd(&memory_bound_parts, count);
        if (2 * schedule_.blocks * demand.cost_of_part(parts) > choice.cost) {
          atomicAdd(&urgent_parts, count);
        }
      }
      numbers += total;
      __syncthreads();
    }
    if (threadIdx.x != 0) return;
    const int second = numbers - memory_bound_parts;
    const float share = rough_ratio(choice.memory_bound_cost, choice.cost);
    *schedule_.plan = {entries,
                       {0, second},
                       {second, numbers},
                       schedule_.memory_bound_blocks(share, urgent_parts),
                       used_slots};
  }

 private:
  /// The block synchronises between two uses.
  ATTNKIT_DEVICE static BlockScan<int, kThreads>& scan() {
    __shared__ BlockScan<int, kThreads> scan;
    return scan;
  }

  template <class Visit>
  ATTNKIT_DEVICE void for_each_demand(int rank, int threads, Visit visit) const {
#pragma unroll 1
    for (int index = rank; index < call_.queries.count; index += threads) {
      const Demand demand = schedule_.requests[index].demand;
      if (demand.row_tiles > 0) visit(index, demand);
    }
  }

  const DecodeSchedule& call_;
  const PrefillSchedule& schedule_;
};

__global__ void __launch_bounds__(kThreads)
    prefill_planner_kernel(const __grid_constant__ DecodeSchedule call,
                           const __grid_constant__ PrefillSchedule schedule) {
  pdl_launch_dependents();
  const Planner planner(call, schedule);
  const Choice& choice = planner.choose_limit();
  planner.write_plan(choice, planner.sort(choice.limit));
  pdl_wait();  // keeps the next kernel behind the check of the sequences
}

}  // namespace

PrefillSchedule prefill_schedule(const AttentionProblem& problem, int blocks, TileShape shape,
                                 Queue& queue) {
  PrefillSchedule schedule{.blocks = blocks, .unit_rows = shape.queries, .keys = shape.keys};
  schedule.requests = queue.scratch<PrefillSchedule::Request>(problem.sequences());
  static_assert(sizeof(PrefillSchedule::Plan) <= sizeof(PrefillSchedule::Entry));
  schedule.entries = queue.scratch<PrefillSchedule::Entry>(problem.sequences() + 1);
  schedule.plan = reinterpret_cast<PrefillSchedule::Plan*>(schedule.entries + problem.sequences());
  const std::int64_t rows = std::int64_t{problem.batch()} * problem.q_len() * problem.heads();
  const std::int64_t units = rows / schedule.unit_rows + problem.sequences() * problem.kv_heads();
  const int parts = ceil_div(problem.k_len(), schedule.keys * PrefillSchedule::kShortestPart);
  schedule.slots =
      static_cast<int>(min_of<std::int64_t>(parts > 1 ? round_up(units * parts, 2) : 0,
                                            PrefillSchedule::kSlotsPerBlock * schedule.blocks));
  return schedule;
}

void plan_prefill_batch(const DecodeSchedule& call, const PrefillSchedule& schedule, Queue& queue) {
  // It reads nothing that the check writes, so the two run side by side.
  queue.launch(prefill_planner_kernel,
               {.blocks = 1, .threads = kThreads, .pdl = call.faulty != nullptr}, call, schedule);
}

}  // namespace attnkit::gpu
