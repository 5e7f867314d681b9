// The source of keys and values whose rows lie anywhere: in pages, or where a list names them.
// Threads look up one row each, for 64 keys at a time, and then share the copying of all. fp8 lands
// in the first half of its place in a tile, and the thread that asked for it widens it.
#pragma once

#include "cuda/gather/gather.h"
#include "cuda/portable/tile/shared_tile.cuh"

namespace attnkit::gpu::portable {

/// The addresses of 64 keys and of their values. A null one stands for zeros.
struct RowAddresses {
  const char* of[2][kDecodeKeys];

  /// A warp has one word of a mask.
  ATTNKIT_DEVICE static int own_key() { return unhoisted_thread() % kDecodeKeys; }

  /// `offset(array)` counts the elements to the thread's key, and is called only if that `exists`.
  template <class Offset>
  ATTNKIT_DEVICE void set(const Rows& k, const Rows& v, Stored stored, bool exists, Offset offset) {
    const unsigned thread = unhoisted_thread();
    if (thread >= 2 * kDecodeKeys) return;
    const Rows& array = thread < kDecodeKeys ? k : v;
    const int size = stored == Stored::kLikeQueries ? 2 : 1;
    of[thread / kDecodeKeys][thread % kDecodeKeys] =
        exists ? static_cast<const char*>(array.data) + offset(array) * size : nullptr;
  }
};

/// `kMayBeScaled` is for the rows that `ScaledRow` describes.
template <class Element, int kKeys, int kColumns, int kThreads, bool kMayBeScaled = false>
class KeyTile : public SharedTile<Element, kKeys, kColumns> {
 public:
  /// What lies past `columns` becomes zeros. `copy` does as `cp_async_or_zfill`.
  template <class Copy>
  ATTNKIT_DEVICE void load(const char* const* rows, int columns, Copy copy) {
    for_each_piece<1>(rows, [&](uint4* to, const char* row, int piece, int) {
      copy(to, row + 16 * piece, (row != nullptr) & (8 * piece < columns));
    });
  }

  template <class Copy>
  ATTNKIT_DEVICE void load_fp8(const char* const* rows, int columns, Stored stored, Copy copy) {
    for_each_piece<2>(rows, [&](uint4* to, const char* row, int piece, int) {
      const bool is_rope = is_scaled(stored) && 16 * piece >= ScaledRow::kRank;
      const char* from =
          row + (is_rope ? ScaledRow::kRopeAt + 2 * (16 * piece - ScaledRow::kRank) : 16 * piece);
      copy(to, from, (row != nullptr) & (16 * piece < columns));
      if (!is_scaled(stored)) return;
      cp_async<16, /*kThroughL1=*/true>(second_half(to),
                                        is_rope ? from + 16 : row + ScaledRow::kScalesAt,
                                        row != nullptr ? 16 : 0);
    });
  }

  /// Once the thread's copies of fp8 are done. It reads all before it writes any, so that their
  /// waits overlap.
  ATTNKIT_DEVICE void widen(Stored stored) {
    uint4 landed[kKeys / kRound * ceil_div(kColumns / 16, kLanes)];
    for_each_piece<2>(nullptr,
                      [&](uint4* at, const char*, int, int number) { landed[number] = *at; });
    for_each_piece<2>(nullptr, [&](uint4* at, const char*, int piece, int number) {
      if (!is_scaled(stored)) return widen_chunk<Element>(landed[number], *at, *second_half(at));
      if (16 * piece >= ScaledRow::kRank) return;
      const auto* scales = reinterpret_cast<const float*>(second_half(at));
      const float scale = scales[16 * piece / ScaledRow::kColumnsPerScale];
      uint4 low, high;
      widen_chunk<__nv_bfloat16>(landed[number], low, high);
      *at = scaled(low, scale), *second_half(at) = scaled(high, scale);
    });
  }

 private:
  /// So many share a row, and a block takes so many rows at once.
  static constexpr int kLanes = max_of(8, kThreads / kKeys), kRound = kThreads / kLanes;

  ATTNKIT_DEVICE static bool is_scaled(Stored stored) {
    return kMayBeScaled && stored == Stored::kScaledRows;
  }

  ATTNKIT_DEVICE static uint4* second_half(uint4* first) {
    return static_cast<uint4*>(
        __cvta_shared_to_generic(__cvta_generic_to_shared(first) ^ sizeof(uint4)));
  }

  /// Calls `visit(its place, its row's address, its number in the row, and among the thread's)` for
  /// 16 bytes that become `kWidth` times as many.
  template <int kWidth, class Addresses, class Visit>
  ATTNKIT_DEVICE void for_each_piece(Addresses rows, Visit visit) {
    constexpr int kPieces = kColumns / 8 / kWidth, kTurns = ceil_div(kPieces, kLanes);
    const unsigned thread = unhoisted_thread(), row = thread / kLanes, lane = thread % kLanes;
    uint4* own = &this->piece(row, kWidth * lane);
    const char* addresses[kKeys / kRound] = {};
    if constexpr (!std::is_null_pointer_v<Addresses>) {
#pragma unroll
      for (int down = 0; down < kKeys; down += kRound) addresses[down / kRound] = rows[row + down];
    }
#pragma unroll
    for (int down = 0; down < kKeys; down += kRound) {
#pragma unroll
      for (int right = 0; right < kPieces; right += kLanes) {
        if (right + kLanes > kPieces && right + lane >= kPieces) continue;
        visit(own + kWidth * right * kKeys + down * kPanelPieces, addresses[down / kRound],
              right + lane, down / kRound * kTurns + right / kLanes);
      }
    }
  }

  ATTNKIT_DEVICE static uint4 scaled(uint4 pairs, float scale) {
    const auto of = [&](std::uint32_t pair) {
      const float2 values = unpack<__nv_bfloat16>(pair);
      return pack<__nv_bfloat16>(values.x * scale, values.y * scale);
    };
    return {of(pairs.x), of(pairs.y), of(pairs.z), of(pairs.w)};
  }
};

}  // namespace attnkit::gpu::portable
