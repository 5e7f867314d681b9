// Gathers tiles of keys and values from a cache, row by row, so that pages may have any size.
#pragma once

#include "cuda/decode/page_id.cuh"
#include "cuda/decode/unit_sight.cuh"
#include "cuda/sm90/attention/cache_products.cuh"
#include "cuda/sm90/tile/cp_async.cuh"

namespace attnkit::gpu::sm90 {

/// Stands in for a page that does not exist. All ones is a NaN in every cache dtype.
struct alignas(16) MissingRow {
  std::uint32_t words[128];

  constexpr MissingRow() : words{} {
    for (std::uint32_t& word : words) word = ~0U;
  }
};

static __device__ const MissingRow kMissingRow;

/// Each of four warps takes 16 keys of a tile. Keys that no row of the unit sees become zeros
/// without being read, as their slots and table entries may hold anything. So do the columns that
/// pad a row to `kDim`.
template <class Stored, int kDim, bool kPlain>
class CacheLoader {
 public:
  using Tile = CacheTile<Stored, kDim>;

  ATTNKIT_DEVICE CacheLoader(const DecodeParams& params, const Segment& segment, int warp,
                             std::uint64_t l2_policy)
      : params_(params), segment_(segment), first_row_(warp * kKeysPerWarp), policy_(l2_policy) {}

  /// Asks for the pages of a tile, and readies the tile before it for `start`. Loads return in
  /// order, so a lookup behind a tile's copies would wait for all of them.
  ATTNKIT_DEVICE void look_up(int tile) {
    const DecodeSchedule& schedule = params_.schedule;
    const Unit& unit = segment_.parts.unit;
    source_ = row_in_page_ >= 0 ? address_of_row() : nullptr;
    row_in_page_ = -1;
    if (tile >= segment_.tiles.end) return;

    const int key =
        schedule.first_key<kPlain>(segment_, tile) + first_row_ + lane_index() % kKeysPerWarp;
    bool seen = segment_.keys.contains(key);
    if (!kPlain && params_.mask.step_count > 0) {
      seen = UnitSight(params_, unit, kUnitRows).bits(key / 32) >> key % 32 & 1;
    }
    if (!seen) return;
    row_in_page_ = key % schedule.page_size;
    page_ = PageId(schedule.cache, unit.sequence.index, key / schedule.page_size);
  }

  ATTNKIT_DEVICE void start(Tile& k, Tile& v) const {
    copy_rows(k, 0, params_.k.columns);
    copy_rows(v, kKeysPerWarp, params_.v.columns);
  }

 private:
  static constexpr int kKeysPerWarp = 16;
  static constexpr int kChunkLength = 16 / sizeof(Stored);
  static constexpr int kLanesPerKey = kDim / kChunkLength;

  /// The lower half of the warp finds the keys' rows and the upper half the values'.
  ATTNKIT_DEVICE const Stored* address_of_row() const {
    const Rows& array = lane_index() < kKeysPerWarp ? params_.k : params_.v;
    const int page = page_.checked(params_.schedule.cache);
    if (page < 0) [[unlikely]]
      return opaque(reinterpret_cast<const Stored*>(&kMissingRow));
    return static_cast<const Stored*>(array.data) + page * array.batch_stride +
           row_in_page_ * array.row_stride + segment_.parts.unit.kv_head * array.head_stride;
  }

  ATTNKIT_DEVICE void copy_rows(Tile& tile, int first_lane, int columns) const {
    // A whole schedule leaves no registers for hoisted addresses.
    const int lane = kPlain ? lane_index() : unhoisted_thread() % kWarpSize;
    const int chunk = lane % kLanesPerKey, column = chunk * kChunkLength;
#pragma unroll
    for (int first = 0; first < kKeysPerWarp; first += kWarpSize / kLanesPerKey) {
      const int key = first + lane / kLanesPerKey;
      const auto* row = reinterpret_cast<const Stored*>(
          __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(source_), first_lane + key));
      cp_async_with_policy(shared_address(&tile.chunk(first_row_ + key, chunk * 8)), row + column,
                           row != nullptr && column < columns, policy_);
    }
  }

  const DecodeParams& params_;
  const Segment& segment_;
  int first_row_;
  std::uint64_t policy_;
  const Stored* source_ = nullptr;
  PageId page_;
  int row_in_page_ = -1;  // or the key is not seen
};

}  // namespace attnkit::gpu::sm90
