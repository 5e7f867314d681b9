// The frame of a persistent, warp-specialised kernel. One block stays on each multiprocessor. Its
// first warpgroup moves data and gives its registers to the others, the consumers, which compute.
#pragma once

#include <algorithm>

#include "cuda/common/plan_walk.cuh"
#include "cuda/common/rows.h"
#include "cuda/common/score_tile.cuh"
#include "cuda/common/workload.h"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace attnkit::gpu::sm90 {

template <DType kDType>
using ElementOf = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;

template <class Kernel>
__global__ void __launch_bounds__((Kernel::kConsumers + 1) * kThreadsPerGroup, 1)
    persistent_kernel(const __grid_constant__ typename Kernel::Params params) {
  constexpr int kRegisters = Kernel::kConsumers == 2 ? 504 : 512;  // per thread of every group
  constexpr int kProducerRegisters = kRegisters - Kernel::kConsumers * Kernel::kConsumerRegisters;
  extern __shared__ __align__(kSwizzleBytes) char memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);

  if (threadIdx.x == 0) {
    shared.init();
    fence_for_async_readers();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpsPerGroup) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    Kernel::produce(params, shared, warp);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Kernel::kConsumerRegisters));
    Kernel::consume(params, shared, warp - kWarpsPerGroup);
  }
}

template <class Kernel>
void launch_persistent(const typename Kernel::Params& params, Queue& queue) {
  static_assert(sizeof(typename Kernel::Shared) <= 227 * 1024);
  const Schedule& schedule = params.workload.schedule;
  const std::int64_t works = std::int64_t{schedule.lines} * schedule.tiles_per_line;
  queue.launch(persistent_kernel<Kernel>,
               {std::min<std::int64_t>(works, queue.info().multiprocessors),
                (Kernel::kConsumers + 1) * kThreadsPerGroup, sizeof(typename Kernel::Shared)},
               params);
}

/// Carries work from the loading warp to the consumers.
class WorkQueue {
 public:
  ATTNKIT_DEVICE void init(int consumer_warps) { ring_.init(1, consumer_warps); }

  /// Claims work until none is left, and calls `load(work, walk)` for each that has any steps.
  template <Axis kKept, int kKeptRows, int kPassingRows, Features kFeatures, class Load>
  ATTNKIT_DEVICE void deal(const Workload& workload, Load load) {
    RingWriter slots(ring_);
    const auto announce = [&](const Work& work) {
      slots.fill(0, [&](int stage, Barrier&) { works_[stage] = work; });
    };
    const Schedule& schedule = workload.schedule;
    const int total = schedule.lines * schedule.tiles();
    for (int number = claim(schedule, blockIdx.x); number < total;
         number = claim(schedule, number + gridDim.x)) {
      Work work = schedule.work(workload.sequences, number);
      const auto start = [&](const auto& walk) {
        work.steps = walk.count() * workload.heads_per_work;
        announce(work);
        if (work.steps > 0) load(work, walk);
      };
      if constexpr (kFeatures != Features::kPlain) {
        if (workload.planned<kFeatures>()) {
          start(PlanWalk<kKept, kKeptRows, kPassingRows>(
              workload.mask, work.sequence, work.head * workload.heads_per_work, work.first));
          continue;
        }
      }
      start(BandWalk<kKept, kKeptRows, kPassingRows>(workload.mask.program.band, work.sequence,
                                                     work.first));
    }
    announce({.steps = -1});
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

 private:
  ATTNKIT_DEVICE static int claim(const Schedule& schedule, int fixed_share) {
    if (schedule.next_number == nullptr) return fixed_share;
    return uniform(lane_index() == 0 ? atomicAdd(schedule.next_number, 1) : 0);
  }

  Ring<2> ring_;
  Work works_[2];
};

template <int kColumns, Features kFeatures, Axis kRows>
ATTNKIT_DEVICE Visibility<kColumns> visibility_of(const Workload& workload,
                                                  const ScoreTile<kRows>& tile) {
  if constexpr (kFeatures != Features::kPlain) {
    if (workload.planned<kFeatures>()) return Visibility<kColumns>::of(workload.mask.program, tile);
  }
  return Visibility<kColumns>::of(workload.mask.program.band, tile);
}

/// Writes the warp's rows of a result, from `first_row` on, as far as the sequence has them.
template <class Element, int kColumns>
ATTNKIT_DEVICE void store_result(const Accumulator<kColumns>& result, const Rows& array,
                                 const Sequence& sequence, Axis axis, int first_row, int head) {
  store_rows(narrow<Element>(result), [&](int half) {
    return array.at<Element>(sequence, axis, first_row + thread_row() + 8 * half, head);
  });
}

/// The hardware barriers that __syncthreads leaves free.
ATTNKIT_DEVICE void meet_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier + 1), "r"(threads) : "memory");
}

ATTNKIT_DEVICE void signal_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier + 1), "r"(threads) : "memory");
}

}  // namespace attnkit::gpu::sm90
