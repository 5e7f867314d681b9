// The tiles that pass by a kept tile of plain attention, under a band or a planned mask.
#pragma once

#include "cuda/portable/general/chunk.cuh"
#include "cuda/schedule/tile_walk.cuh"
#include "cuda/softmax/score_tile.cuh"

namespace attnkit::gpu::general {

/// Numbers the kept tiles of a call. Under a causal mask, the longest of a sequence come first.
struct KeptTiles {
  TileSlots slots;
  int heads = 0;

  static KeptTiles of(const AttentionProblem& problem, Axis axis) {
    const bool queries = axis == Axis::kQueries;
    return {TileSlots::of(problem.sequences(), problem.packing.has_value(), axis,
                          queries ? problem.q_len() : problem.k_len(), kTileRows),
            queries ? problem.heads() : problem.kv_heads()};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t count() const {
    return std::int64_t{slots.count} * heads;
  }

  /// Its `first` is past the sequence's end for an unused number.
  ATTNKIT_DEVICE Work work(const SequenceTable& sequences, std::int64_t number) const {
    const auto rank = static_cast<int>(number % slots.count);
    const auto [sequence, first] =
        slots.find(sequences, slots.axis == Axis::kQueries ? slots.count - 1 - rank : rank);
    return {sequence, static_cast<int>(number / slots.count), first};
  }
};

/// Kept keys meet the queries of every head of their group, one head after another.
template <Axis kKept>
class TileRoute {
 public:
  static constexpr bool kConverts = false;

  struct Step : PassingTile {
    int head = 0;  ///< of the queries
  };

  ATTNKIT_DEVICE TileRoute(const Workload& workload, const Work& work)
      : workload_(workload), work_(work) {}

  ATTNKIT_DEVICE Step start() const { return last_before(kMaxLength, work_.head * heads()); }
  ATTNKIT_DEVICE Step after(Step step) const { return last_before(step.first, step.head); }

  ATTNKIT_DEVICE Place result_place() const {
    return Place::of(work_.sequence, kKept, work_.first + lane_row(), work_.head);
  }

  ATTNKIT_DEVICE Place kept_place(int = 0) const {
    return kKept == Axis::kKeys && is_unseen(work_.first, work_.head) ? Place{} : result_place();
  }

  ATTNKIT_DEVICE Place passing_place(Step step) const {
    const int head = kKept == Axis::kQueries ? work_.head / workload_.group : step.head;
    if (kKept == Axis::kQueries && step.partial && is_unseen(step.first, head)) return {};
    return Place::of(work_.sequence, other(kKept), step.first + lane_row(), head);
  }

  ATTNKIT_DEVICE ScoreTile<kKept> tile_of(Step step) const {
    return {work_.sequence, step.head, work_.first + warp_row(), step.first};
  }

  ATTNKIT_DEVICE Visibility<kTileRows> visibility_of(Step step) const {
    if (!step.partial) return Visibility<kTileRows>::everything();
    return gpu::visibility_of<kTileRows, kFeatures>(workload_, tile_of(step));
  }

 private:
  static constexpr Features kFeatures = Features::kGeneral;

  ATTNKIT_DEVICE int heads() const { return kKept == Axis::kKeys ? workload_.group : 1; }

  ATTNKIT_DEVICE bool is_unseen(int first_key, int kv_head) const {
    return workload_.is_unseen<kFeatures>(work_.sequence, kv_head, first_key + lane_row());
  }

  ATTNKIT_DEVICE Step last_before(int end, int head) const {
    using Walk = TileWalk<kKept, kTileRows, kTileRows, kFeatures>;
    for (;; ++head, end = kMaxLength) {
      const PassingTile tile = Walk(workload_, work_, head).last_before(end);
      if (tile.exists() || kKept == Axis::kQueries || head + 1 == (work_.head + 1) * heads()) {
        return {tile, head};
      }
    }
  }

  const Workload& workload_;
  const Work& work_;
};

}  // namespace attnkit::gpu::general
