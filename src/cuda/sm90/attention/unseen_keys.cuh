// TMA copies whole tiles, so the loading warp clears the rows of keys that no query sees before it
// hands their tile on.
#pragma once

#include "cuda/schedule/workload.h"
#include "cuda/sm90/tile/ring.cuh"

namespace attnkit::gpu::sm90 {

/// Those of one tile. Each lane knows about four neighbouring rows.
template <int kRows, Features kFeatures>
class UnseenKeys {
 public:
  UnseenKeys() = default;

  /// `head` is that of the queries.
  ATTNKIT_DEVICE UnseenKeys(const Workload& workload, const Sequence& sequence, int head,
                            int first) {
    if (own_row() >= kRows) return;
    rows_ = workload.mask.unseen_from(sequence, head / workload.group, first + own_row(),
                                      workload.planned<kFeatures>()) &
            low_bits(kRowsPerLane);
  }

  ATTNKIT_DEVICE bool any() const { return __any_sync(kAllLanes, rows_ != 0); }

  template <class Tile>
  ATTNKIT_DEVICE void clear(Tile& tile) const {
    constexpr int kChunks = kPanelRowBytes / sizeof(uint4);
#pragma unroll 1
    for (std::uint32_t left = rows_; left != 0; left &= left - 1) {
      const int row = own_row() + __ffs(left) - 1;
#pragma unroll 1
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        auto* chunks = reinterpret_cast<uint4*>(&tile.panels[panel][row * kPanelColumns]);
        // Each lane starts at another bank.
#pragma unroll 2
        for (int at = 0; at < kChunks; ++at) chunks[(at + lane_index()) % kChunks] = {};
      }
    }
  }

 private:
  static constexpr int kRowsPerLane = 4;
  static_assert(kRows <= kRowsPerLane * kWarpSize && kRows % kRowsPerLane == 0);

  ATTNKIT_DEVICE static int own_row() { return kRowsPerLane * lane_index(); }

  std::uint32_t rows_ = 0;
};

}  // namespace attnkit::gpu::sm90
