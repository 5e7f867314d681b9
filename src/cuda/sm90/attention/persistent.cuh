// The frame of a persistent, warp-specialised kernel. One block stays on each multiprocessor. Its
// first warpgroup moves data and gives its registers to the others, the consumers, which compute.
#pragma once

#include <algorithm>

#include "cuda/runtime/rows.h"
#include "cuda/schedule/claim.cuh"
#include "cuda/schedule/plan_walk.cuh"
#include "cuda/schedule/workload.h"
#include "cuda/sm90/tile/roles.cuh"
#include "cuda/sm90/tile/tma.cuh"
#include "cuda/sm90/tuning.h"
#include "cuda/softmax/score_tile.cuh"

namespace attnkit::gpu::sm90 {

template <class Kernel>
__global__ void __launch_bounds__((Kernel::kConsumers + 1) * kThreadsPerGroup, 1)
    persistent_kernel(const __grid_constant__ typename Kernel::Params params) {
  constexpr int kRegisters = registers_to_share((Kernel::kConsumers + 1) * kThreadsPerGroup);
  constexpr int kProducerRegisters = kRegisters - Kernel::kConsumers * Kernel::kConsumerRegisters;
  auto& shared = initialised_shared_memory<typename Kernel::Shared>();
  pdl_wait();

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpsPerGroup) {
    setmaxnreg_dec<kProducerRegisters>();
    Kernel::produce(params, shared, warp);
  } else {
    setmaxnreg_inc<Kernel::kConsumerRegisters>();
    Kernel::consume(params, shared, warp - kWarpsPerGroup);
  }
}

template <class Kernel>
void launch_persistent(const typename Kernel::Params& params, Queue& queue) {
  static_assert(sizeof(typename Kernel::Shared) <= kMostSharedBytes);
  const Schedule& schedule = params.workload.schedule;
  const std::int64_t works = std::int64_t{schedule.lines} * schedule.tiles_per_line;
  queue.launch(persistent_kernel<Kernel>,
               {.blocks = std::min<std::int64_t>(works, queue.info().multiprocessors),
                .threads = (Kernel::kConsumers + 1) * kThreadsPerGroup,
                .shared_bytes = sizeof(typename Kernel::Shared),
                .pdl = true},
               params);
}

/// Calls `use(walk)` with the tiles that pass by a work.
template <Axis kKept, int kKeptRows, int kPassingRows, Features kFeatures, class Use>
ATTNKIT_DEVICE void with_walk(const Workload& workload, const Work& work, Use use) {
  if constexpr (has_any(kFeatures, Features::kMasked)) {
    if (workload.planned<kFeatures>()) {
      const int head = kKept == Axis::kKeys ? workload.first_head(work) : work.head;
      return use(PlanWalk<kKept>(workload.mask, work.sequence, head, work.first));
    }
  }
  const BandWalk<kKept, kKeptRows, kPassingRows> walk(workload.mask.program.band, work.sequence,
                                                      work.first);
  use(kKept == Axis::kKeys ? walk.within(workload.queries_of(work)) : walk);
}

/// Carries work from the warp that claims it to the warp that loads and to the consumers.
template <Axis kKept, int kKeptRows, int kPassingRows, Features kFeatures>
class WorkQueue {
 public:
  /// So many warps `take` each work, beside the one that follows it.
  ATTNKIT_DEVICE void init(int warps) {
    ring_.init(1, warps + 1);
    running_low_.init(1);
  }

  /// Claims work until none is left, and calls `prepare(work)` for each that has any steps.
  /// When that has few left to load, it calls `conclude(its number)`.
  template <class Prepare, class Conclude>
  ATTNKIT_DEVICE void deal(const Workload& workload, Prepare prepare, Conclude conclude) {
    RingWriter slots(ring_);
    const auto announce = [&](const Work& work) {
      slots.fill(0, [&](int stage, Mbarrier&) { works_[stage] = work; });
    };
    const Schedule& schedule = workload.schedule;
    const int total = workload.works();
    std::uint32_t parity = 0;
    for (int number = claim(schedule, total, blockIdx.x); number < total;
         number = claim(schedule, total, number + gridDim.x)) {
      Work work = schedule.work(workload.sequences, number);
      with_walk(workload, work,
                [&](const auto& walk) { work.steps = walk.count() * workload.heads_per_work; });
      announce(work);
      if (work.steps == 0) continue;
      prepare(work);
      running_low_.wait(parity);
      parity ^= 1;
      conclude(number);
    }
    announce({.steps = -1});
  }

  /// For the loading warp: calls `load(work, walk, for_each_step)` for each work that has steps,
  /// where `for_each_step(visit)` calls `visit(first, partial, head)` for each step.
  template <class Load>
  ATTNKIT_DEVICE void follow(const Workload& workload, Load load) {
    take([&](const Work& work, int steps) {
      if (steps == 0) return;
      with_walk(workload, work, [&](const auto& walk) {
        load(work, walk, [&](auto visit) {
          int until_claim = max(steps - kClaimAheadSteps, 0);
          for_each_step(workload, work, walk, [&](int first, bool partial, int head) {
            if (until_claim-- == 0) running_low_.arrive();
            visit(first, partial, head);
          });
        });
      });
    });
  }

  /// Calls `compute(work, steps)` for each work that is dealt.
  template <class Compute>
  ATTNKIT_DEVICE void take(Compute compute) {
    for (RingReader slots(ring_);; slots.release()) {
      const Work& work = works_[slots.acquire()];
      const int steps = uniform(work.steps);
      if (steps < 0) return;
      compute(work, steps);
    }
  }

  template <class Use>
  ATTNKIT_DEVICE static void with_walk(const Workload& workload, const Work& work, Use use) {
    sm90::with_walk<kKept, kKeptRows, kPassingRows, kFeatures>(workload, work, use);
  }

 private:
  template <class Walk, class Visit>
  ATTNKIT_DEVICE static void for_each_step(const Workload& workload, const Work& work,
                                           const Walk& walk, Visit visit) {
    if constexpr (kKept == Axis::kQueries) {
      walk.for_each([&](int first, bool partial) { visit(first, partial, work.head); });
    } else {
      int round = workload.first_head(work);
      do {
        walk.for_each([&](int first, bool partial) {
#pragma unroll 1
          for (int head = round; head < round + workload.heads_per_round; ++head) {
            visit(first, partial, head);
          }
        });
        round += workload.heads_per_round;
      } while (round < workload.first_head(work) + workload.heads_per_work);
    }
  }

  ATTNKIT_DEVICE static int claim(const Schedule& schedule, int total, int fixed_share) {
    if (schedule.next_number == nullptr) return fixed_share;
    return claim_work(schedule.next_number, total, gridDim.x);
  }

  Ring<2> ring_;
  Mbarrier running_low_;
  Work works_[2];
};

/// Writes the warp's rows of a result, from `first_row` on, as far as the sequence has them.
template <class Element, int kColumns>
ATTNKIT_DEVICE void store_result(const Accumulator<kColumns>& result, const Rows& array,
                                 const Sequence& sequence, Axis axis, int first_row, int head) {
  const auto row_at = [&](int half) {
    return array.at<Element>(sequence, axis, first_row + thread_row() + 8 * half, head);
  };
  store_rows(narrow<Element>(result), row_at, array.columns);
}

}  // namespace attnkit::gpu::sm90
