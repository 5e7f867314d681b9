// Gathered tiles for a wide kernel. The rows of a work are heads of its tokens, and each step holds
// 64 keys of their list.
#pragma once

#include "cuda/gather/walk.cuh"
#include "cuda/sm90/attention/persistent.cuh"
#include "cuda/sm90/gather/kernels.h"
#include "cuda/sm90/gather/scaled_rows.cuh"
#include "cuda/sm90/gather/tuning.h"
#include "cuda/sm90/gather/waves.cuh"
#include "cuda/sm90/gather/work_rows.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, Dims kDims, bool kBackward>
class ListSource {
 public:
  static constexpr int kCluster = 1;
  /// The forward's loaders of latents have one piece a step, and so the time to wait for it.
  static constexpr bool kFences = !kBackward && kDims == Dims::kLatents;
  static constexpr bool kHasScaledRows =
      !kBackward && kDims == Dims::kLatents && std::is_same_v<Element, __nv_bfloat16>;

  static constexpr bool kUnites = !kBackward || backward_step(kDims).most_tokens > 1;

  /// A work has at least one.
  struct alignas(16) Step {
    int last;
    int saved;                  ///< the backward's place for its scores, or -1
    const char* first_rows[2];  ///< of k and v
    int rows[kKeysPerStep];     ///< see RowNumbering
    uint2 visible[kMostTokensPerList];
  };

  StepQueue<ListWork, Step, kListStepsAhead> queue;

  ATTNKIT_DEVICE void init(int reading_warps) { queue.init(reading_warps); }

  ATTNKIT_DEVICE void walk(const ListParams& params) {
    RingWriter steps(queue.ring);
    for (Step& step : queue.steps)
      step.rows[lane_index()] = step.rows[kWarpSize + lane_index()] = -1;
    queue.deal([&](auto announce) {
      const int total = params.works();
      Waves waves(!kBackward && key_dim(kDims) <= 256 && params.in_waves ? params.next_work + 1
                                                                         : nullptr);
      // A block's first work is its own, which spares a short call a trip to memory.
      for (int number = blockIdx.x; number < total;
           number = gridDim.x + claim_work(params.next_work, total, 0)) {
        const ListWork work = params.lists.work(number);
        if (work.token >= 0) waves.run([&] { walk_list(params, steps, announce(work)); });
      }
    });
  }

  template <class Feed>
  ATTNKIT_DEVICE void load(const ListParams& params, Feed feed) {
    RingReader steps(queue.ring);
    queue.take([&](const ListWork& work) {
      feed(Stay::kKept, [&](Operand operand, auto& tile, int column, Mbarrier& done) {
        const Rows& array = operand == kQk ? params.q : params.d_out;
        const auto row_at = [&](int row) {
          return work_row(params.lists, work, row).in<Element>(array);
        };
        gather_rows<Element>(row_at, array.columns).load(tile, column, done);
      });
      for (bool last = false; !last; steps.release()) {
        const Step& step = queue.steps[steps.acquire()];
        last = uniform(step.last) != 0;
        feed(Stay::kPassing, [&](Operand operand, auto& tile, int column, Mbarrier& done) {
          const RowGather<Element, NumberedRows> rows(
              rows_of(params, step, operand), (operand == kQk ? params.k : params.v).columns);
          if (kBackward || params.stored == Stored::kLikeQueries) {
            return kFences ? rows.load_and_fence(tile, column) : rows.load(tile, column, done);
          }
          if constexpr (kHasScaledRows) {
            if (params.stored == Stored::kScaledRows) {
              return ScaledRows::load(rows_of(params, step, operand), tile, column, done);
            }
          }
          rows.load_fp8(tile, column);
        });
      }
    });
    cp_async_wait_all();
  }

  /// What a consumer needs of a step.
  struct Seen {
    std::uint32_t visible[2];
    bool last, partial;
    int saved;
  };

  ATTNKIT_DEVICE Seen next(const Lists& lists, RingReader<kListStepsAhead>& steps) const {
    const Step& step = queue.steps[steps.acquire()];
    const auto [low, high] = step.visible[kUnites ? own_token(lists) : 0];
    const bool partial = __any_sync(kAllLanes, (low & high) != ~0U);
    const Seen seen{{low, high}, uniform(step.last) != 0, partial, step.saved};
    steps.release();
    return seen;
  }

  ATTNKIT_DEVICE static void hide(Accumulator<kKeysPerStep>& scores, const Seen& step) {
    if (!step.partial) return;
    const std::uint32_t low = step.visible[0] >> thread_column();
    const std::uint32_t high = step.visible[1] >> thread_column();
    Visibility<kKeysPerStep>{{{low, high}, {low, high}}}.apply(scores);
    seldom();
  }

 private:
  ATTNKIT_DEVICE static const char* first_row_of(const ListParams& params, const ListWork& work,
                                                 Operand operand) {
    const Rows& array = operand == kQk ? params.k : params.v;
    return static_cast<const char*>(array.data) +
           params.lists.offset_of(array, work, 0) * (params.stored == Stored::kLikeQueries ? 2 : 1);
  }

  /// Negative if the block table names no page for the key.
  ATTNKIT_DEVICE static int number_of(const ListParams& params, const Sequence& sequence, int key) {
    const Lists& lists = params.lists;
    if (kBackward || lists.cache.table.data == nullptr) return sequence.k_begin + key;
    const int page = lists.cache.page(sequence.index, key / lists.slots_per_page);
    if (page < 0) return -1;
    return page * params.numbering.per_page + key % lists.slots_per_page * params.numbering.per_row;
  }

  /// A step is handed on once it is known whether another follows.
  ATTNKIT_DEVICE void walk_list(const ListParams& params, RingWriter<kListStepsAhead>& steps,
                                ListWork& work) {
    const int list = work.list - params.lists.range.begin;
    const char* first_row =
        opaque(first_row_of(params, work, static_cast<Operand>(lane_index() % 2)));
    int saved = 0;
    bool holds_step = false;
    const auto write = [&](StepKeys keys, bool saves, auto see) {
      if (holds_step) steps.publish();
      holds_step = true;
      Step& step = queue.steps[steps.acquire()];
      if constexpr (kBackward) prefetch(params, queue.steps[(steps.stage() + 2) % kListStepsAhead]);
      const int place = kBackward && saves ? list * params.saved.capacity + saved++ : -1;
      step.last = 0, step.saved = place;
      step.first_rows[lane_index() % 2] = first_row;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = keys.of[half], at = half * kWarpSize + lane_index();
        const int row = step.rows[at] = key < 0 ? -1 : number_of(params, work.sequence, key);
        if (!kBackward && key >= 0 && row < 0) work.faulty = true;
        if (place >= 0 && work.first_row == 0)
          params.saved.slots[std::int64_t{place} * kKeysPerStep + at] = row;
      }
      see(step.visible);
    };
    const auto ballots = [](bool low, bool high) {
      return uint2{__ballot_sync(kAllLanes, low), __ballot_sync(kAllLanes, high)};
    };
    if (kUnites && params.lists.token_shift > 0) {
      for_each_united_step(params.lists, work, [&](StepKeys keys, const unsigned(&viewers)[2]) {
        write(keys, true, [&](uint2* visible) {
#pragma unroll
          for (int token = 0; token < kMostTokensPerList; ++token) {
            visible[token] =
                ballots((viewers[0] >> token & 1) != 0, (viewers[1] >> token & 1) != 0);
          }
        });
      });
    } else {
      ListWalk(params.lists, work).for_each([&](StepKeys keys, bool regular) {
        write(keys, !regular,
              [&](uint2* visible) { *visible = ballots(keys.of[0] >= 0, keys.of[1] >= 0); });
      });
    }
    if (!holds_step)
      write({}, false, [](uint2* visible) { visible[lane_index() % kMostTokensPerList] = {}; });
    if (kBackward) params.saved.counts[list] = saved;
    __syncwarp();
    queue.steps[steps.stage()].last = 1;
    steps.publish();
  }

  /// The backward's only stage would wait for each trip to memory. Rows that came much earlier than
  /// a step ahead would push each other out of L2.
  ATTNKIT_DEVICE static void prefetch(const ListParams& params, const Step& step) {
    rows_of(params, step, kQk).template prefetch<2 * key_dim(kDims)>(2 * params.k.columns);
    if constexpr (kDims == Dims::kLatents) return;
    rows_of(params, step, kVo).template prefetch<2 * value_dim(kDims)>(2 * params.v.columns);
  }

  ATTNKIT_DEVICE static NumberedRows rows_of(const ListParams& params, const Step& step,
                                             Operand operand) {
    return {step.rows, step.first_rows[operand], params.numbering.bytes[operand]};
  }
};

}  // namespace attnkit::gpu::sm90
