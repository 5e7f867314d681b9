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
    if (params_.run_length == 0 || (clears_unseen && id.step.partial && cuts_a_run(id))) {
      gather(id, ring, stages);
      return ring.fill(0, [&](int stage, Mbarrier&) { tag(stage); });
    }
    ring.fill(sizeof(Tile), [&](int stage, Mbarrier& done) {
      copy_runs(id, stages[stage], done);
      tag(stage);
    });
  }

 private:
  /// Whether some run has both keys that are seen and keys that are not. A lane looks at four.
  ATTNKIT_DEVICE bool cuts_a_run(const KeyTileId<kKeys>& id) const {
    const int row = 4 * lane_index() % kKeys, length = params_.run_length;
    const bool lacks_some = (~id.seen[row / kKeysPerWord] >> row % kKeysPerWord & 0xF) != 0;
    return __any_sync(kAllLanes, lacks_some && id.sees_any(row & -length, length));
  }

  template <class Tile>
  ATTNKIT_DEVICE void copy_runs(const KeyTileId<kKeys>& id, Tile& tile, Mbarrier& done) const {
    const Divisor& page_size = params_.decode.schedule.page_size;
    const int head = id.kv_head, length = params_.run_length;
    int row_in_page = id.step.first_key % page_size, page = id.pages[0];
#pragma unroll 1
    for (int row = 0, next = 1; row < kKeys; row += length, ++next) {
      const TmaPageRows run(map_, page, row_in_page, head, l2_policy(true));
      page = id.pages[next];
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        run.load_async(tile, panel, row, 0, done, 1);
      }
      row_in_page = row_in_page + length == page_size ? 0 : row_in_page + length;
    }
  }

  template <class Tile, int kStages>
  ATTNKIT_DEVICE void gather(const KeyTileId<kKeys>& id, RingWriter<kStages>& ring,
                             Tile (&stages)[kStages]) const {
    const auto* head = static_cast<const Stored*>(array_.data) + id.kv_head * array_.head_stride;
    const int run_bits = highest_bit(max(params_.run_length, 1));
    const GatheredRows<kKeys> rows([&](int row) {
      const int page = id.pages[row >> run_bits];
      const int row_in_page = (id.step.first_key + row) % params_.decode.schedule.page_size;
      const Stored* address = head + page * array_.batch_stride + row_in_page * array_.row_stride;
      return (page >= 0) & id.sees_any(row, 1) ? address : nullptr;
    });
    rows.template load_async<Tile::kPanels>(stages[ring.acquire()], 0,
                                            {0, array_.columns * int{sizeof(Stored)}});
    // Readers fence only if every tile is gathered.
    if (params_.run_length == 0) return ring.barrier().hold_until_copied();
    cp_async_wait_all();
    fence_proxy_async();
  }

  const PrefillParams& params_;
  const Rows& array_;
  const TensorMap& map_;
};

}  // namespace attnkit::gpu::sm90
