// Fills three panels of each stage of a ring, with a segment's queries and then with its tiles of a
// latent cache. A whole warp calls everything here.
#pragma once

#include "cuda/decode/unit_sight.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tile/cp_async.cuh"
#include "cuda/sm90/tile/tma.cuh"

namespace attnkit::gpu::sm90 {

inline constexpr int kPanelsPerLoader = 3;

/// The stages hold the columns from `kFirstColumn` on.
template <class Element, class Part, int kStages, int kFirstColumn, bool kGeneral>
class LatentLoader {
 public:
  ATTNKIT_DEVICE LatentLoader(const LatentDecodeParams& params, Ring<kStages>& ring,
                              Part (&stages)[kStages], int first_panel, std::uint64_t l2_policy)
      : params_(params),
        ring_(ring),
        stages_(stages),
        first_panel_(first_panel),
        policy_(l2_policy) {}

  /// Unless null, `missed_a_page` gets a flag for each stage.
  ATTNKIT_DEVICE void load(const Segment& segment, Range tiles, bool* missed_a_page) {
    if (tiles.size() == 0) return;
    const DecodeParams& decode = params_.decode;
    const Unit& unit = segment.parts.unit;
    gather(Gathered([&](int row) {
      const auto [token, head] = decode.query_of(unit, row);
      return decode.q.at<const Element>(unit.sequence, Axis::kQueries, token, head);
    }));
    ring_.publish();

    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const int first_key = decode.schedule.first_key<!kGeneral>(segment, tile);
      bool missed = false;
      const auto place_of = [&](int row, int count) {
        const int key = first_key + row;
        bool seen = row < kDecodeKeys && key < segment.keys.end && key + count > segment.keys.begin;
        if (kGeneral && decode.mask.step_count > 0) {
          seen = UnitSight(decode, unit, kUnitRows).bits(key / kKeysPerWord) >> lane_index() & 1;
        }
        const DecodeSchedule& schedule = decode.schedule;
        const int page =
            seen ? schedule.cache.page(unit.sequence.index, key / schedule.page_size) : -1;
        missed |= seen && page < 0;
        return Place{page, key % schedule.page_size};
      };
      const bool in_runs = !kGeneral && params_.run_length > 0;
      if (in_runs) {
        const int row = lane_index() * params_.run_length;
        copy_run(place_of(row, params_.run_length), row);
      } else {
        const bool fp8 = kGeneral && params_.fp8;
        const Gathered rows([&](int row) { return address_of(place_of(row, 1), fp8 ? 1 : 2); });
        fp8 ? gather_fp8(rows) : gather(rows);
      }
      missed = __any_sync(kAllLanes, missed);
      ring_.fill(in_runs && first_panel_ == 0 ? sizeof(Part) : 0, [&](int stage, Mbarrier&) {
        if (missed_a_page != nullptr) missed_a_page[stage] = missed;
      });
    }
  }

 private:
  using Gathered = GatheredRows<kDecodeKeys>;

  /// Page -1 reads as zeros.
  struct Place {
    int page, row;
  };

  ATTNKIT_DEVICE const char* address_of(Place place, int element_bytes) const {
    const Rows& cache = params_.decode.k;
    if (place.page < 0) return nullptr;
    return static_cast<const char*>(cache.data) +
           (place.page * cache.batch_stride + place.row * cache.row_stride) * element_bytes;
  }

  /// Each lane takes a run, and the blocks of a cluster take turns at the panels.
  ATTNKIT_DEVICE void copy_run(Place place, int row) {
    const TmaPageRows run(params_.cache, place.page, place.row, 0, policy_);
    Part& part = stages_[ring_.acquire()];
    if (row >= kDecodeKeys) return;
    const int sharers = params_.sharers;
#pragma unroll 1
    for (int panel = first_panel_ + (first_panel_ + blockIdx.x) % sharers;
         panel < first_panel_ + kPanelsPerLoader; panel += sharers) {
      run.load_async(part, panel, row, kFirstColumn, ring_.barrier(), sharers);
    }
  }

  ATTNKIT_DEVICE int first_column() const { return kFirstColumn + first_panel_ * kPanelColumns; }

  ATTNKIT_DEVICE void gather(const Gathered& rows) {
    rows.load_async<kPanelsPerLoader>(stages_[ring_.acquire()], first_panel_,
                                      {2 * first_column(), kMaxLength});
    ring_.barrier().hold_until_copied();
  }

  /// Shared memory is full, so each lane widens its own chunks where they land.
  ATTNKIT_DEVICE void gather_fp8(const Gathered& rows) {
    constexpr int kLanes = kPanelColumns / 16;
    Part& part = stages_[ring_.acquire()];
    rows.load_async<kPanelsPerLoader, 2>(part, first_panel_, {first_column(), kMaxLength});
    cp_async_wait_all();
    const int first_row = lane_index() / kLanes * kLanes;
    const int column = first_panel_ * kPanelColumns + lane_index() % kLanes * 16;
#pragma unroll 1
    for (int turn = 0; turn < kDecodeKeys / kWarpSize * kLanes; ++turn) {
      const int row = turn / kLanes * kWarpSize + first_row + turn % kLanes;
      const auto chunk = [&](int panel, int half) -> uint4& {
        return part.chunk(row, column + panel * kPanelColumns + 8 * half);
      };
      uint4 landed[kPanelsPerLoader];
#pragma unroll
      for (int panel = 0; panel < kPanelsPerLoader; ++panel) landed[panel] = chunk(panel, 0);
#pragma unroll
      for (int panel = 0; panel < kPanelsPerLoader; ++panel) {
        widen_chunk<Element>(landed[panel], chunk(panel, 0), chunk(panel, 1));
      }
    }
  }

  const LatentDecodeParams& params_;
  RingWriter<kStages> ring_;
  Part (&stages_)[kStages];
  int first_panel_;
  std::uint64_t policy_;
};

}  // namespace attnkit::gpu::sm90
