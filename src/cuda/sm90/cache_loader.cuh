// Gathers tiles of keys and values from a cache, row by row, so that pages may have any size.
#pragma once

#include "cuda/common/decode.h"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace attnkit::gpu::sm90 {

/// Stands in for a page that does not exist. All ones is a NaN in every cache dtype.
struct alignas(16) MissingRow {
  std::uint32_t words[128];

  constexpr MissingRow() : words{} {
    for (std::uint32_t& word : words) word = ~0U;
  }
};

static __device__ const MissingRow kMissingRow;

/// What is read only once should not push anything else out of L2.
ATTNKIT_DEVICE std::uint64_t l2_policy(bool read_again) {
  std::uint64_t once, again;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(again));
  return read_again ? again : once;
}

/// Starts a copy of 16 bytes to shared memory. A null `row` gives zeros.
template <class Stored>
ATTNKIT_DEVICE void copy_chunk(std::uint32_t to, const Stored* row, int column,
                               std::uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               :
               : "r"(to), "l"(row + column), "r"(row != nullptr ? 16 : 0), "l"(policy)
               : "memory");
}

ATTNKIT_DEVICE void await_chunks() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// A tile of fp8 rows as they lie in the cache.
template <int kRows, int kColumns>
struct alignas(16) ByteTile {
  std::uint8_t bytes[kRows][kColumns];

  struct Layout {
    ATTNKIT_DEVICE static int offset(int row, int column) { return row * kColumns + column; }
  };

  /// One thread's share of the tile, when a warpgroup converts it to 16 bits.
  class Share {
   public:
    ATTNKIT_DEVICE Share(const ByteTile& tile, int thread)
        : row_(thread / kChunksPerRow), column_(thread % kChunksPerRow * 8) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        chunks_[i] = *reinterpret_cast<const uint2*>(&tile.bytes[row_ + i * kRowStep][column_]);
      }
    }

    template <class Element>
    ATTNKIT_DEVICE void widen(SharedTile<Element, kRows, kColumns>& wide) const {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        wide.chunk(row_ + i * kRowStep, column_) = widen_fp8<Element>(chunks_[i].x, chunks_[i].y);
      }
    }

   private:
    static constexpr int kChunksPerRow = kColumns / 8;
    static constexpr int kRowStep = kThreadsPerGroup / kChunksPerRow, kChunks = kRows / kRowStep;

    int row_, column_;
    uint2 chunks_[kChunks];
  };
};

/// Each of four warps takes 16 keys of a tile. Keys that no row of the unit sees become zeros
/// without being read, as their slots and table entries may hold anything.
template <class Stored, int kDim>
class CacheLoader {
 public:
  /// The lower half of the warp finds the keys' rows and the upper half the values'.
  ATTNKIT_DEVICE CacheLoader(const DecodeParams& params, const Segment& segment, int tile, int warp)
      : first_row_(warp * kKeysPerWarp) {
    const Unit& unit = segment.parts.unit;
    policy_ = l2_policy(unit.sequence.q_len * params.schedule.group > kUnitRows);
    const int key = tile * kDecodeKeys + first_row_ + lane_index() % kKeysPerWarp;
    bool seen = segment.keys.contains(key);
    if (params.mask.step_count > 0) seen = seen_by_any_row(params, unit, key / 32) >> key % 32 & 1;
    if (!seen) return;

    const CacheIndex& cache = params.schedule.cache;
    const Rows& array = lane_index() < kKeysPerWarp ? params.k : params.v;
    const int ordinal = key / cache.page_size;
    const int page = cache.page(unit.sequence.index, ordinal);
    source_ = page < 0 ? reinterpret_cast<const Stored*>(&kMissingRow)
                       : static_cast<const Stored*>(array.data) + page * array.batch_stride +
                             (key - ordinal * cache.page_size) * array.row_stride +
                             unit.kv_head * array.head_stride;
  }

  template <class Tile>
  ATTNKIT_DEVICE void start(Tile& k, Tile& v) const {
    copy_rows(k, 0);
    copy_rows(v, kKeysPerWarp);
  }

 private:
  static constexpr int kKeysPerWarp = 16;
  static constexpr int kChunkLength = 16 / sizeof(Stored);
  static constexpr int kLanesPerKey = kDim / kChunkLength;

  ATTNKIT_DEVICE static std::uint32_t seen_by_any_row(const DecodeParams& params, const Unit& unit,
                                                      int word) {
    std::uint32_t seen = 0;
#pragma unroll 1
    for (int row = lane_index(); row < kUnitRows; row += kWarpSize) {
      const auto [token, head] = params.query_of(unit, row);
      if (token < unit.sequence.q_len) seen |= params.mask.bits(unit.sequence, head, token, word);
    }
    return __reduce_or_sync(kAllLanes, seen);
  }

  template <class Tile>
  ATTNKIT_DEVICE void copy_rows(Tile& tile, int first_lane) const {
    const int column = lane_index() % kLanesPerKey * kChunkLength;
#pragma unroll
    for (int first = 0; first < kKeysPerWarp; first += kWarpSize / kLanesPerKey) {
      const int key = first + lane_index() / kLanesPerKey;
      const auto* row = reinterpret_cast<const Stored*>(
          __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(source_), first_lane + key));
      copy_chunk(shared_address(&tile) + Tile::Layout::offset(first_row_ + key, column), row,
                 column, policy_);
    }
  }

  int first_row_;
  std::uint64_t policy_;
  const Stored* source_ = nullptr;
};

}  // namespace attnkit::gpu::sm90
