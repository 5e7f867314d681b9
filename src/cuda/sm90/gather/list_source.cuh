// Gathered tiles for a wide kernel. The rows of a work are heads of one token, and each step holds
// 64 keys of their list.
#pragma once


#include "cuda/gather/walk.cuh"
#include "cuda/sm90/attention/persistent.cuh"
#include "cuda/sm90/gather/kernels.h"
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
    int rows[kKeysPerStep];  ///< see RowNumbering
  };

  StepQueue<ListWork, Step> queue;

  ATTNKIT_DEVICE void init(int reading_warps) { queue.init(reading_warps); }

  ATTNKIT_DEVICE void walk(const ListParams& params) {
    RingWriter steps(queue.ring);
    queue.deal([&](auto announce) {
      const int total = params.works();
      for (int number; (number = claim_work(params.next_work, total, gridDim.x)) < total;) {
        const ListWork work = params.lists.work(number);
        if (work.token >= 0) {
          if (!(params.knob & 1)) { prefetch_rows(params.q, work);
 if (kBackward) prefetch_rows(params.d_out, work); }
 walk_list(params, steps, announce(work));
        }
      }
    });
  }

  template <bool kFences, class Feed>
 ATTNKIT_DEVICE void load(const ListParams& params, Feed feed) {
    RingReader steps(queue.ring);
    queue.take([&](const ListWork& work) {
      feed(Stay::kKept, [&](Operand operand, auto& tile, int column, Mbarrier& done) {
        const Rows& array = operand == kQk ? params.q : params.d_out;
        const auto row_at = [&](int row) { return row_of(array, work, row); };
        gather_rows<Element>(row_at, array.columns).template load<false>(tile, column, done);
      });
      const char* first_rows[] = {first_row_of(params, work, kQk), first_row_of(params, work, kVo)};
      for (bool last = false; !last; steps.release()) {
        const Step& step = queue.steps[steps.acquire()];
        last = uniform(step.last) != 0;
        // The backward's only stage, and a loader that widens, wait for each trip to memory.
        const bool widens = !kBackward && params.stored != Stored::kLikeQueries;
        RingReader ahead = steps;
        ahead.advance();
        const bool looks_ahead = (kBackward || widens) && !last && ahead.try_acquire() && !(params.knob & 2);
        feed(Stay::kPassing, [&](Operand operand, auto& tile, int column, Mbarrier& done) {
          const char* first_row = operand == kQk ? first_rows[0] : first_rows[1];
          const int stride = params.numbering.bytes[operand];
          const int columns = (operand == kQk ? params.k : params.v).columns;
          const RowGather<Element, NumberedRows> rows({step.rows, first_row, stride}, columns);
          if (!widens) rows.template load<kFences>(tile, column, done);
          if (looks_ahead) {
            const int size = widens ? 1 : 2, end = min_of<int>(column + sizeof(tile) / kPanelRowBytes, columns);
            const bool has_rope = params.stored == Stored::kScaledRows && end == columns;
            NumberedRows{queue.steps[ahead.stage()].rows, first_row, stride}.prefetch(
                {column * size, has_rope ? ScaledRow::kBytes : end * size});
          }
          if (!widens) return;
          if constexpr (kHasScaledRows) {
            if (params.stored == Stored::kScaledRows) return rows.load_scaled(tile, column);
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

  ATTNKIT_DEVICE Seen next(RingReader<kStepsAhead>& steps) const {
    const Step& step = queue.steps[steps.acquire()];
    const std::uint32_t low = step.visible[0], high = step.visible[1];
    const Seen seen{{low, high}, uniform(step.last) != 0, uniform(low & high) != -1, step.saved};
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

  /// Null for a row that only pads the work.
  ATTNKIT_DEVICE static Element* row_of(const Rows& array, const ListWork& work, int row) {
    if (row >= work.rows) return nullptr;
    return array.at<Element>(work.sequence, Axis::kQueries, work.token, work.head + row);
  }

 private:
  static constexpr bool kHasScaledRows =
      !kBackward && kDims == Dims::kLatents && std::is_same_v<Element, __nv_bfloat16>;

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
  ATTNKIT_DEVICE void walk_list(const ListParams& params, RingWriter<kStepsAhead>& steps,
                                ListWork& work) {
    
 const int list = work.list - params.lists.range.begin;
    int saved = 0;
    bool holds_step = false;
    const auto write = [&](StepKeys keys, int place) {
      Step& step = queue.steps[steps.acquire()];
      step.last = 0, step.saved = place;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = keys.of[half], at = half * kWarpSize + lane_index();
        const int row = step.rows[at] = key < 0 ? -1 : number_of(params, work.sequence, key);
        step.visible[half] = __ballot_sync(kAllLanes, row >= 0);
        if (!kBackward && key >= 0 && row < 0) work.faulty = true;
        if (place >= 0 && work.first_row == 0) params.saved.slots[std::int64_t{place} * kKeysPerStep + at] = row;
      }
    };
    for_each_step(params.lists, work, [&](StepKeys keys, bool regular) {
      if (holds_step) steps.publish();
      holds_step = true;
      write(keys, kBackward && !regular ? list * params.saved.capacity + saved++ : -1);
    });
    if (!holds_step) write({}, -1);
    if (kBackward) params.saved.counts[list] = saved;
    __syncwarp();
    queue.steps[steps.stage()].last = 1;
    steps.publish();
  }

  /// All blocks start their works at about one time, and would then wait for memory together.
  ATTNKIT_DEVICE static void prefetch_rows(const Rows& array, const ListWork& work) {
const Element* first = row_of(array, work, 0);
#pragma unroll 1
    for (int column = 0; column < array.columns; column += kPanelColumns) {
      for (const int row : {lane_index(), kWarpSize + lane_index()}) {
        prefetch_to_l2(first + min(row, work.rows - 1) * array.head_stride + column);
      }
    }
  }
};

}  // namespace attnkit::gpu::sm90
