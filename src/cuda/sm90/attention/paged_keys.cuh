// A cache as the source of the forward loop's keys or values. TMA copies runs of rows that lie in
// one page; rows of smaller pages are gathered.
#pragma once

#include "cuda/sm90/attention/key_walk.cuh"
#include "cuda/sm90/tile/cp_async.cuh"
#include "cuda/sm90/tile/tma.cuh"

namespace attnkit::gpu::sm90 {

/// One warp's loads from one array, whose rows it copies as they are stored.
template <int kKeys, class Stored>
class PagedRows {
 public:
  ATTNKIT_DEVICE PagedRows(const PrefillParams& params, const Rows& array, const TensorMap& map)
      : params_(params), array_(array), map_(map) {}

  /// Fills the ring's next stage, and calls `tag(stage)` from one lane. If it `clears_unseen`, the
  /// keys that no query sees become zeros: a NaN among the values would survive its weight of 0.
  template <class Tile, int kStages, class Tag>
  ATTNKIT_DEVICE void load(const KeyTileId<kKeys>& id, RingWriter<kStages>& ring,
                           Tile (&stages)[kStages], bool clears_unseen, Tag tag) const {
    const bool gathers = params_.run_length == 0 || (clears_unseen && cuts_a_run(id));
    gathers ? gather(id, ring, stages) : copy_runs(id, ring, stages);
    ring.fill(gathers ? 0 : sizeof(Tile), [&](int stage, Mbarrier&) { tag(stage); });
  }

 private:
  /// Page -1 reads as zeros.
  struct Place {
    int page, row;
  };

  /// Of `count` rows of the tile that lie in one page.
  ATTNKIT_DEVICE Place place_of(const KeyTileId<kKeys>& id, int row, int count) const {
    const DecodeSchedule& schedule = params_.decode.schedule;
    if (row >= kKeys || !id.sees_any(row, count)) return {-1, 0};
    const int key = id.step.first_key + row;
    return {schedule.cache.page(id.sequence, key / schedule.page_size), key % schedule.page_size};
  }

  /// Whether some run has both keys that are seen and keys that are not. A lane looks at four.
  ATTNKIT_DEVICE bool cuts_a_run(const KeyTileId<kKeys>& id) const {
    const int row = 4 * lane_index() % kKeys, length = params_.run_length;
    const bool lacks_some = (~id.seen[row / kKeysPerWord] >> row % kKeysPerWord & 0xF) != 0;
    return __any_sync(kAllLanes, lacks_some && id.sees_any(row & -length, length));
  }

  /// Each lane takes a run.
  template <class Tile, int kStages>
  ATTNKIT_DEVICE void copy_runs(const KeyTileId<kKeys>& id, RingWriter<kStages>& ring,
                                Tile (&stages)[kStages]) const {
    const int row = lane_index() * params_.run_length;
    const Place place = place_of(id, row, params_.run_length);
    const TmaPageRows run(map_, place.page, place.row, id.kv_head, l2_policy(true));
    Tile& tile = stages[ring.acquire()];
    if (row >= kKeys) return;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      run.load_async(tile, panel, row, 0, ring.barrier(), 1);
    }
  }

  template <class Tile, int kStages>
  ATTNKIT_DEVICE void gather(const KeyTileId<kKeys>& id, RingWriter<kStages>& ring,
                             Tile (&stages)[kStages]) const {
    const GatheredRows<kKeys> rows([&](int row) -> const Stored* {
      const Place place = place_of(id, row, 1);
      if (place.page < 0) return nullptr;
      return static_cast<const Stored*>(array_.data) + place.page * array_.batch_stride +
             place.row * array_.row_stride + id.kv_head * array_.head_stride;
    });
    rows.template load_async<Tile::kPanels>(stages[ring.acquire()], 0,
                                            {0, array_.columns * int{sizeof(Stored)}});
    cp_async_wait_all();
    fence_proxy_async();
  }

  const PrefillParams& params_;
  const Rows& array_;
  const TensorMap& map_;
};

}  // namespace attnkit::gpu::sm90
