// The frame of the kernels for wide heads and gathered keys. Of the first warpgroup, one warp walks
// the keys and three load. Two more warpgroups compute, each with a job of its own.
#pragma once

#include "cuda/runtime/queue.h"
#include "cuda/sm90/tile/roles.cuh"
#include "cuda/sm90/wide/tuning.h"
#include "cuda/softmax/gradient.cuh"

namespace attnkit::gpu::sm90 {

inline constexpr int kWideThreads = 3 * kThreadsPerGroup;

template <class Element, int kColumns>
using WideTile = SharedTile<Element, kWideRows, kColumns>;

/// Which array of an axis: q or k, which make the scores, or their partners d_out and v.
enum Operand : std::uint8_t { kQk, kVo };

/// A block keeps its own rows on chip while the tiles of the other axis pass by.
enum class Stay : std::uint8_t { kKept, kPassing };

/// Keeps ptxas from turning the branch that this is in into selects, which every step would run.
ATTNKIT_DEVICE void seldom() { __nanosleep(0); }

/// `subtract_maxima` behind a branch.
template <class Scores, class Statistics>
ATTNKIT_DEVICE void lower_huge_rows(Scores& scores, const Statistics& statistics) {
  if (!__any_sync(kAllLanes, statistics.has_maxima())) return;
  subtract_maxima(scores, statistics);
  seldom();
}

/// Releases a stage that the warp has read into registers. Those reads queue behind the other
/// consumer's products, where an arrival in the cluster would overtake them.
template <int kStages>
ATTNKIT_DEVICE void release_after_reading(RingReader<kStages>& ring, int sharers) {
  fence_proxy_async();
  ring.release_in_cluster(sharers);
}

/// Gives each warp its job: `produce(warp)`, or `consume(group, warp)` with a constant group.
template <WideRegisters kRegisters = WideRegisters{}, class Produce, class Consume>
ATTNKIT_DEVICE void take_roles(Produce produce, Consume consume) {
  // Each role reads it anew, so that a spill among the producers does not reach the consumers.
  const auto own_warp = [] { return uniform(unhoisted_thread() % kThreadsPerGroup / kWarpSize); };
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpsPerGroup) {
    setmaxnreg_dec<kRegisters.producer>();
    produce(warp);
  } else if (warp < 2 * kWarpsPerGroup) {
    setmaxnreg_inc<kRegisters.first>();
    consume(std::integral_constant<int, 0>{}, own_warp());
  } else {
    setmaxnreg_inc<kRegisters.second>();
    consume(std::integral_constant<int, 1>{}, own_warp());
  }
}

/// `Kernel::Source` has the walker's and the loaders' code, and `Kernel::Loop` says what they fill.
template <class Kernel>
struct WideShared : Kernel::Loop::Stages {
  typename Kernel::Source source;

  ATTNKIT_DEVICE void init() {
    Kernel::Loop::Stages::init(Kernel::Source::kCluster);
    source.init(Kernel::Loop::kLoaders + Kernel::Loop::kWarpsThatFollowSteps);
  }
};

template <class Kernel, class Params>
__global__ void __launch_bounds__(kWideThreads, 1)
    wide_kernel(const __grid_constant__ Params params) {
  auto& shared = initialised_shared_memory<WideShared<Kernel>>();
  if constexpr (Kernel::Source::kCluster > 1) cluster_sync();
  pdl_wait();
  take_roles<Kernel::kRegisters>(
      [&](int warp) {
        if (warp == 0) return shared.source.walk(params);
        Kernel::Loop::with_feed(shared, warp - 1,
                                [&](auto feed) { shared.source.load(params, feed); });
      },
      [&](auto group, int warp) {
        Kernel::template consume<group()>(params, shared, shared.source, warp);
      });
  if constexpr (Kernel::Source::kCluster > 1) cluster_sync();
}

/// The kernel is persistent, and a cluster takes one of the `works` at a time.
template <class Kernel, class Params>
void launch_wide(const Params& params, std::int64_t works, Queue& queue) {
  constexpr int kCluster = Kernel::Source::kCluster;
  static_assert(sizeof(WideShared<Kernel>) <= kMostSharedBytes);
  const std::int64_t clusters = queue.info().multiprocessors / kCluster;
  queue.launch(wide_kernel<Kernel, Params>,
               {.blocks = min_of(works, clusters) * kCluster,
                .threads = kWideThreads,
                .shared_bytes = sizeof(WideShared<Kernel>),
                .pdl = true,
                .cluster_blocks = kCluster},
               params);
}

/// Carries works, and the steps of each, from the walker to the other warps.
template <class Work, class Step, int kStepsAhead>
class StepQueue {
 public:
  Step steps[kStepsAhead];
  Ring<kStepsAhead> ring;

  ATTNKIT_DEVICE void init(int reading_warps) {
    ring.init(1, reading_warps);
    works_ring_.init(1, reading_warps);
  }

  /// Calls `list(announce)`. `announce(work)` returns the copy that the others read.
  template <class List>
  ATTNKIT_DEVICE void deal(List list) {
    RingWriter slots(works_ring_);
    list([&](const Work& work) -> Work& {
      Work& copy = works_[slots.stage()];
      slots.fill(0, [&](int stage, Mbarrier&) { works_[stage] = work, exists_[stage] = 1; });
      __syncwarp();
      return copy;
    });
    slots.fill(0, [&](int stage, Mbarrier&) { exists_[stage] = 0; });
  }

  template <class Compute>
  ATTNKIT_DEVICE void take(Compute compute) {
    for (RingReader slots(works_ring_); uniform(exists_[slots.acquire()]) != 0; slots.release()) {
      compute(works_[slots.stage()]);
    }
  }

 private:
  Ring<2> works_ring_;
  Work works_[2];
  int exists_[2];
};

}  // namespace attnkit::gpu::sm90
