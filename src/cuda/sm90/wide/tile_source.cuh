// Contiguous tiles for a wide kernel. A cluster of two blocks takes a work of 128 rows. Each block
// keeps 64 of them, and loads half of every passing tile for both.
#pragma once

#include "cuda/decode/rows.cuh"
#include "cuda/sm90/attention/persistent.cuh"
#include "cuda/sm90/wide/kernels.h"
#include "cuda/sm90/wide/row_gather.cuh"

namespace attnkit::gpu::sm90 {

/// Gives both blocks of a pair the first one's number. As each also sends one, neither can get more
/// than a round ahead.
class PairedClaims {
 public:
  ATTNKIT_DEVICE void init() {
    for (Mbarrier& barrier : arrived_) barrier.init(1);
  }

  ATTNKIT_DEVICE int pass(int number, unsigned round) {
    Mbarrier& arrived = arrived_[round % 2];
    __syncwarp();
    if (elect_one()) {
      arrived.expect_tx(sizeof(int));
      asm volatile(
          "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %3;"
          "  mapa.shared::cluster.u32 done, %2, %3;"
          "  st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [to], %1, [done]; }"
          :
          : "r"(shared_address(&numbers_[round % 2])), "r"(number), "r"(arrived.address()),
            "r"(1 - blockIdx.x % 2)
          : "memory");
    }
    arrived.arrive();
    arrived.wait(round / 2 % 2);
    return blockIdx.x % 2 == 0 ? number : uniform(numbers_[round % 2]);
  }

 private:
  Mbarrier arrived_[2];
  int numbers_[2];
};

template <class Element, Axis kKept, Features kFeatures>
class TileSource {
 public:
  static constexpr int kCluster = kWideCluster;

  struct alignas(16) Step {
    int first, head;
    int partial;
    std::uint32_t unseen[2];  ///< passing keys that no query sees
    Maybe<kKept == Axis::kKeys, TileStatistics<kWideRows>> statistics;
  };

  /// The `first` of each work is the block's own.
  StepQueue<Work, Step, kTilesAhead> queue;

  ATTNKIT_DEVICE void init(int reading_warps) {
    queue.init(reading_warps);
    claims_.init();
  }

  ATTNKIT_DEVICE void walk(const WideParams& params) {
    const Workload& workload = params.workload;
    const int total = workload.works(), heads = workload.heads_per_work;
    RingWriter steps(queue.ring);
    queue.deal([&](auto announce) {
      for (int round = 0;; ++round) {
        const int number = claim(workload.schedule, total, round);
        if (number >= total) return;
        const Work pair = workload.schedule.work(workload.sequences, number);
        with_walk<kKept, kCluster * kWideRows, kWideRows, kFeatures>(
            workload, pair, [&](const auto& tiles) {
              const int own = pair.first + blockIdx.x % kCluster * kWideRows;
              const Work& work = announce({pair.sequence, pair.head, own, tiles.count() * heads});
              if (work.steps > 0 && elect_one()) prefetch_kept(params, work);
              tiles.for_each([&](int first, bool partial) {
#pragma unroll 1
                for (int head = 0; head < heads; ++head) {
                  hand_on(params, steps, work.sequence, workload.first_head(work) + head, first,
                          partial);
                }
              });
            });
      }
    });
  }

  template <class Feed>
  ATTNKIT_DEVICE void load(const WideParams& params, Feed feed) {
    const Workload& workload = params.workload;
    RingReader steps(queue.ring);
    queue.take([&](const Work& work) {
      if (work.steps == 0) return;
      const int first_head = workload.first_head(work);
      const auto loader = [&](Stay stay, int head, int first, std::uint32_t low,
                              std::uint32_t high) {
        const Axis axis = stay == Stay::kKept ? kKept : other(kKept);
        if (axis == Axis::kKeys) head /= workload.group;
        return [=, &params, &work](Operand operand, auto& tile, int column, Mbarrier& done) {
          const WideArray& array = (stay == Stay::kKept ? params.kept : params.passing)[operand];
          if (axis == Axis::kKeys && (low | high) != 0) [[unlikely]] {
            const auto row_at = [&](int row) -> const Element* {
              if ((row < kWarpSize ? low : high) >> lane_index() & 1) return nullptr;
              return array.rows.at<const Element>(work.sequence, axis, first + row, head);
            };
            return gather_rows<Element>(row_at, array.rows.columns).load_and_fence(tile, column);
          }
          const TmaRows rows(array.map, work.sequence, axis, head);
          if (!elect_one()) return;
          done.expect_tx(sizeof(tile));
          stay == Stay::kKept ? rows.load_async(tile, first, done, column)
                              : rows.multicast_async(tile, first, done, column);
        };
      };
      const auto [low, high] = unseen_of<kKept>(workload, work.sequence, first_head, work.first);
      feed(Stay::kKept, loader(Stay::kKept, first_head, work.first, low, high));
      for (int left = work.steps; left > 0; --left) {
        const Step& step = queue.steps[steps.acquire()];
        const auto load =
            loader(Stay::kPassing, step.head, step.first, step.unseen[0], step.unseen[1]);
        steps.release();
        feed(Stay::kPassing, load);
      }
    });
  }

  /// A consumer's way through the steps.
  class Reader : public RingReader<kTilesAhead> {
   public:
    struct Seen {
      bool last, partial;
      int first, head;
    };

    ATTNKIT_DEVICE explicit Reader(TileSource& source)
        : RingReader(source.queue.ring), steps_(source.queue.steps) {}

    /// The step stays until it is released. It is one of the `left` of its work.
    ATTNKIT_DEVICE Seen next(int& left) {
      const Step& step = steps_[acquire()];
      return {--left == 0, uniform(step.partial) != 0, step.first, step.head};
    }

    ATTNKIT_DEVICE StatisticsByColumn<kWideRows> statistics() const {
      return {steps_[stage()].statistics};
    }

   private:
    const Step* steps_;
  };

  using Seen = typename Reader::Seen;

  ATTNKIT_DEVICE static void hide(Accumulator<kWideRows>& scores, const Workload& workload,
                                  const Work& work, const Seen& step, int warp) {
    if (!step.partial) return;

    const ScoreTile<kKept> tile{work.sequence, step.head, first_row(work, warp), step.first};
    visibility_of<kWideRows, kFeatures>(workload, tile).apply(scores);
    seldom();
  }

  ATTNKIT_DEVICE static int first_row(const Work& work, int warp) {
    return work.first + warp * kRowsPerWarp;
  }

  ATTNKIT_DEVICE static OutputRows<Element> output(const WideParams& params, const Work& work,
                                                   int warp, PerRow factor) {
    const auto row_at = [&](int half) {
      const int row = first_row(work, warp) + thread_row() + 8 * half;
      return params.out.at<Element>(work.sequence, kKept, row, work.head);
    };
    return {factor, {row_at(0), row_at(1)}, params.out.columns, true};
  }

 private:
  ATTNKIT_DEVICE int claim(const Schedule& schedule, int total, int round) {
    const int clusters = gridDim.x / kCluster;
    if (schedule.next_number == nullptr) return blockIdx.x / kCluster + round * clusters;
    const bool claims = blockIdx.x % kCluster == 0;
    return claims_.pass(claims ? claim_work(schedule.next_number, total, clusters) : 0, round);
  }

  ATTNKIT_DEVICE static void prefetch_kept(const WideParams& params, const Work& work) {
    const Workload& workload = params.workload;
    const int head = kKept == Axis::kKeys ? workload.first_head(work) / workload.group : work.head;
#pragma unroll 1
    for (const WideArray& array : params.kept) {
      if (array.rows.data == nullptr) break;
      TmaRows(array.map, work.sequence, kKept, head).prefetch<WideTile<Element, 512>>(work.first);
    }
  }

  template <Axis kAxis>
  ATTNKIT_DEVICE static uint2 unseen_of(const Workload& workload, const Sequence& sequence,
                                        int head, int first) {
    if constexpr (kAxis == Axis::kQueries) return {};
    const auto word = [&](int key) {
      return workload.mask.unseen_from(sequence, head / workload.group, key,
                                       workload.planned<kFeatures>());
    };
    return {word(first), word(first + kKeysPerWord)};
  }

  ATTNKIT_DEVICE void hand_on(const WideParams& params, RingWriter<kTilesAhead>& steps,
                              const Sequence& sequence, int head, int first, bool partial) {
    constexpr bool kWithStatistics = kKept == Axis::kKeys;
    const uint2 unseen =
        partial ? unseen_of<other(kKept)>(params.workload, sequence, head, first) : uint2{};
    steps.fill(kWithStatistics ? sizeof(Step::statistics) : 0, [&](int stage, Mbarrier& done) {
      Step& step = queue.steps[stage];
      step.first = first, step.head = head, step.partial = partial;
      step.unseen[0] = unseen.x, step.unseen[1] = unseen.y;
      if constexpr (kWithStatistics) {
        const StatisticsTable& table = params.statistics;
        tma_load_bulk(step.statistics,
                      &table.tile<kWideRows>(table.index_of(sequence, head, first)), done);
      }
    });
  }

  PairedClaims claims_;
};

template <class Kernel>
void launch_on_tiles(const WideParams& params, Queue& queue) {
  const Schedule& schedule = params.workload.schedule;
  launch_wide<Kernel>(params, std::int64_t{schedule.lines} * schedule.tiles_per_line, queue);
}

}  // namespace attnkit::gpu::sm90
