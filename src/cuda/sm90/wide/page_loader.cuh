// Loads a segment's queries and then its tiles of a cache, for a wide kernel. A whole warp calls
// everything here.
#pragma once

#include "cuda/decode/unit_sight.cuh"
#include "cuda/sm90/tile/tma.cuh"
#include "cuda/sm90/wide/kernels.h"
#include "cuda/sm90/wide/row_gather.cuh"

namespace attnkit::gpu::sm90 {

/// Unless all rows are `kGathered`, TMA copies the runs of each tile whose keys are all seen.
template <class Element, bool kGathered>
class PageLoader {
 public:
  ATTNKIT_DEVICE PageLoader(const WideDecodeParams& params, Segment& segment,
                            std::uint64_t l2_policy)
      : params_(params), decode_(params.decode), segment_(segment), policy_(l2_policy) {}

  template <class Feed>
  ATTNKIT_DEVICE void load(Range tiles, Feed feed) const {
    if (tiles.size() == 0) return;
    feed(Stay::kKept, [&](Operand, auto& tile, int column, Mbarrier& done) {
      const auto row_at = [&](int row) {
        const auto [token, head] = decode_.query_of(unit(), row);
        return decode_.q.at<const Element>(unit().sequence, Axis::kQueries, token, head);
      };
      gather_rows<Element>(row_at, decode_.q.columns).load(tile, column, done);
    });

    for (int at = tiles.begin; at < tiles.end; ++at) {
      const int first_key = decode_.schedule.first_key<!kGathered>(segment_, at);
      const Range keys = segment_.keys;
      // A NaN in a hidden slot of a run would survive its weight of 0.
      if (!kGathered && first_key >= keys.begin && first_key + kDecodeKeys <= keys.end) {
        const int row = lane_index() * params_.run_length;
        const Place run = place_of(first_key + row, row < kDecodeKeys);
        feed(Stay::kPassing, [&](Operand operand, auto& tile, int column, Mbarrier& done) {
          copy_runs(operand, run, row, tile, column, done);
        });
      } else {
        const Place upper = place_of_row(first_key), lower = place_of_row(first_key + kWarpSize);
        feed(Stay::kPassing, [&](Operand operand, auto& tile, int column, Mbarrier& done) {
          gather(operand, upper, lower, tile, column, done);
        });
      }
    }
  }

 private:
  /// Page -1 reads as zeros.
  struct Place {
    int page, row;
  };

  ATTNKIT_DEVICE const Unit& unit() const { return segment_.parts.unit; }

  ATTNKIT_DEVICE Place place_of(int key, bool seen) const {
    const DecodeSchedule& schedule = decode_.schedule;
    const int page =
        seen ? schedule.cache.page(unit().sequence.index, key / schedule.page_size) : -1;
    if (seen && page < 0) segment_.faulty = true;
    return {page, key % schedule.page_size};
  }

  ATTNKIT_DEVICE Place place_of_row(int first_key) const {
    const int key = first_key + lane_index();
    if (kGathered && decode_.mask.step_count > 0) {
      const auto seen = UnitSight(decode_, unit(), kUnitRows).bits(first_key / kKeysPerWord);
      return place_of(key, seen >> lane_index() & 1);
    }
    return place_of(key, segment_.keys.contains(key));
  }

  /// Each lane takes a run, and the blocks of a cluster take turns at the panels.
  template <class Tile>
  ATTNKIT_DEVICE void copy_runs(Operand operand, Place place, int row, Tile& tile, int column,
                                Mbarrier& done) const {
    const Rows& cache = operand == kQk ? decode_.k : decode_.v;
    const int head = cache.head_stride != 0 ? unit().kv_head : 0, sharers = params_.sharers;
    const TmaPageRows run(params_.maps[operand], place.page, place.row, head, policy_);
    if (row == 0) done.expect_tx(sizeof(Tile));
    if (row >= kDecodeKeys) return;
#pragma unroll 1
    for (int panel = (column / kPanelColumns + blockIdx.x) & (sharers - 1); panel < Tile::kPanels;
         panel += sharers) {
      run.load_async(tile, panel, row, column, done, sharers);
    }
  }

  template <class Tile>
  ATTNKIT_DEVICE void gather(Operand operand, Place upper, Place lower, Tile& tile, int column,
                             Mbarrier& done) const {
    const Rows& cache = operand == kQk ? decode_.k : decode_.v;
    const bool fp8 = kGathered && params_.fp8;
    const auto row_at = [&](int row) -> const char* {
      const Place place = row < kWarpSize ? upper : lower;
      if (place.page < 0) return nullptr;
      const std::int64_t offset = place.page * cache.batch_stride + place.row * cache.row_stride +
                                  unit().kv_head * cache.head_stride;
      return static_cast<const char*>(cache.data) + offset * (fp8 ? 1 : 2);
    };
    const auto rows = gather_rows<Element>(row_at, cache.columns);
    if (fp8) return rows.load_fp8(tile, column);
    kGathered ? rows.load(tile, column, done) : rows.load_and_fence(tile, column);
  }

  const WideDecodeParams& params_;
  const DecodeParams& decode_;
  Segment& segment_;
  std::uint64_t policy_;
};

}  // namespace attnkit::gpu::sm90
