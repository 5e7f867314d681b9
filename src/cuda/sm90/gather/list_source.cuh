// Gathered tiles for a wide kernel. The rows of a work are heads of one token, and each step holds
// 64 keys of their list.
#pragma once

#include "cuda/gather/gather.h"
#include "cuda/gather/walk.cuh"
#include "cuda/sm90/attention/persistent.cuh"
#include "cuda/sm90/wide/row_gather.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, Dims kDims, bool kBackward>
class ListSource {
 public:
  static constexpr int kCluster = 1;

  /// A work has at least one.
  struct alignas(16) Step {
    std::uint32_t visible[2];
    int last;
    int saved;  ///< the backward's place for its scores, or -1
    int slots[kKeysPerStep];
  };

  StepQueue<ListWork, Step> queue;

  ATTNKIT_DEVICE void init(int reading_warps) { queue.init(reading_warps); }

  ATTNKIT_DEVICE void walk(const GatherParams& params) {
    RingWriter steps(queue.ring);
    queue.deal([&](auto announce) {
      const int total = params.works();
      for (int number; (number = claim_work(params.next_work, total, gridDim.x)) < total;) {
        const ListWork work = params.lists.work(number);
        if (work.token >= 0) {
          walk_list(params, steps, announce(work));
        } else if (kBackward) {
          params.saved.counts[work.list - params.lists.range.begin] = 0;
        }
      }
    });
  }

  template <class Feed>
  ATTNKIT_DEVICE void load(const GatherParams& params, Feed feed) {
    RingReader steps(queue.ring);
    queue.take([&](const ListWork& work) {
      feed(Stay::kKept, [&](Operand operand, auto& tile, int column, Mbarrier& done) {
        const Rows& array = operand == kQk ? params.q : params.d_out;
        const auto row_at = [&](int row) { return row_of(array, work, row); };
        RowGather<Element>(row_at, array.columns).load_async(tile, column, done);
      });
      for (bool last = false; !last;) {
        const Step& step = queue.steps[steps.acquire()];
        const int upper = step.slots[lane_index()], lower = step.slots[kWarpSize + lane_index()];
        last = uniform(step.last) != 0;
        steps.release();
        feed(Stay::kPassing, [&](Operand operand, auto& tile, int column, Mbarrier& done) {
          load_keys(params, work, operand, upper, lower, tile, column, done);
        });
      }
    });
    cp_async_wait_all();
  }

  ATTNKIT_DEVICE static void hide(Accumulator<kKeysPerStep>& scores, const Step& step) {
    const std::uint32_t low = step.visible[0], high = step.visible[1];
    if (uniform(low & high) == -1) return;
    const std::uint32_t own[2] = {low >> thread_column(), high >> thread_column()};
    Visibility<kKeysPerStep>{{{own[0], own[1]}, {own[0], own[1]}}}.apply(scores);
  }

  /// Null for a row that only pads the work.
  ATTNKIT_DEVICE static Element* row_of(const Rows& array, const ListWork& work, int row) {
    if (row >= work.rows) return nullptr;
    return array.at<Element>(work.sequence, Axis::kQueries, work.token, work.head + row);
  }

 private:
  /// A step is handed on once it is known whether another follows.
  ATTNKIT_DEVICE void walk_list(const GatherParams& params, RingWriter<kStepsAhead>& steps,
                                ListWork& work) {
    StepKeys held;
    int held_place = -1, saved = 0;
    bool holds = false;
    const auto hand_on = [&](bool last) {
      Step& step = queue.steps[steps.acquire()];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        step.slots[half * kWarpSize + lane_index()] = held.of[half];
        const std::uint32_t visible = __ballot_sync(kAllLanes, held.of[half] >= 0);
        if (lane_index() == 0) step.visible[half] = visible;
      }
      if (lane_index() == 0) step.last = last, step.saved = held_place;
      steps.publish();
    };
    const int list = work.list - params.lists.range.begin;
    for_each_step(params.lists, work, [&](StepKeys keys, bool regular) {
      if (holds) hand_on(false);
      holds = true;
      held_place = kBackward && !regular ? list * params.saved.capacity + saved++ : -1;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = keys.of[half];
        const int slot = held.of[half] = key < 0 ? -1 : params.lists.slot_of(work.sequence, key);
        if (key >= 0 && slot < 0) work.faulty = true;
        if (held_place >= 0 && work.first_row == 0) {
          params.saved.slots[std::int64_t{held_place} * kKeysPerStep + half * kWarpSize + lane_index()] = slot;
        }
        if (!kBackward && params.stored != Stored::kLikeQueries && slot >= 0) prefetch(params, work, slot);
      }
    });
    if (kBackward) params.saved.counts[list] = saved;
    hand_on(true);
  }

  /// The loaders wait for fp8 rows to land, so those had better be in L2.
  ATTNKIT_DEVICE static void prefetch(const GatherParams& params, const ListWork& work, int slot) {
#pragma unroll 1
    for (int operand = kQk; operand <= (kDims == Dims::kLatents ? kQk : kVo); ++operand) {
      const Rows& array = operand == kQk ? params.k : params.v;
      const char* row = static_cast<const char*>(array.data) + params.lists.offset_of(array, work, slot);
      const int bytes = params.stored == Stored::kScaledRows ? ScaledRow::kBytes : array.columns;
#pragma unroll 1
      for (int at = 0; at < bytes + 112; at += 128) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + min(at, bytes - 1)));
      }
    }
  }

  template <class Tile>
  ATTNKIT_DEVICE static void load_keys(const GatherParams& params, const ListWork& work,
                                       Operand operand, int upper, int lower, Tile& tile,
                                       int column, Mbarrier& done) {
    const Rows& array = operand == kQk ? params.k : params.v;
    const Stored stored = kBackward ? Stored::kLikeQueries : params.stored;
    const auto row_at = [&](int row) -> const char* {
      const int slot = row < kWarpSize ? upper : lower;
      if (slot < 0) return nullptr;
      return static_cast<const char*>(array.data) +
             params.lists.offset_of(array, work, slot) * (stored == Stored::kLikeQueries ? 2 : 1);
    };
    const RowGather<Element> rows(row_at, array.columns);
    if (stored == Stored::kLikeQueries) return rows.load_async(tile, column, done);
    if constexpr (Tile::kPanels == 3 && kDims == Dims::kLatents && std::is_same_v<Element, __nv_bfloat16>) {
      if (stored == Stored::kScaledRows) return rows.load_scaled(tile, column);
    }
    rows.load_fp8(tile, column);
  }
};

}  // namespace attnkit::gpu::sm90
