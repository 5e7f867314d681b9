// One warp of a prefill block claims its work, and tells the loaders where its tiles of keys lie.
#pragma once

#include "cuda/decode/page_id.cuh"
#include "cuda/decode/prefill_claims.cuh"
#include "cuda/decode/unit_sight.cuh"
#include "cuda/sm90/attention/forward_loop.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tile/segment_queue.cuh"

namespace attnkit::gpu::sm90 {

/// A tile of one KV head of one sequence.
template <int kKeys>
struct KeyTileId {
  static constexpr int kWords = kKeys / kKeysPerWord;

  Step step;
  int kv_head;  ///< a negative one ends the stream
  /// A bit for each key. The others' slots and table entries may hold anything.
  std::uint32_t seen[kWords];
  int pages[kKeys];  ///< one for each run of rows, or -1 for zeros

  /// For a `count` of keys that is a power of two, from a multiple of it on.
  ATTNKIT_DEVICE bool sees_any(int first, int count) const {
    if (count > kKeysPerWord) return sees_any_word(first / kKeysPerWord, count / kKeysPerWord);
    return (seen[first / kKeysPerWord] >> first % kKeysPerWord & low_bits(count)) != 0;
  }

 private:
  ATTNKIT_DEVICE bool sees_any_word(int first, int count) const {
    std::uint32_t any = 0;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      any |= Range{first, first + count}.contains(word) ? seen[word] : 0;
    }
    return any != 0;
  }
};

/// The tiles of all a block's segments, one after another. Its depth is how far ahead work is
/// claimed.
template <int kKeys>
struct KeyStream {
  static constexpr int kDepth = 3;

  Ring<kDepth> ring;
  KeyTileId<kKeys> tiles[kDepth];

  /// Calls `visit(tile)` for each.
  template <class Visit>
  ATTNKIT_DEVICE void follow(Visit visit) {
    for (RingReader slots(ring);; slots.release()) {
      const KeyTileId<kKeys>& tile = tiles[slots.acquire()];
      if (uniform(tile.kv_head) < 0) return;
      visit(tile);
    }
  }
};

template <int kRows, int kKeys, bool kMayHaveMask>
class KeyWalk {
 public:
  ATTNKIT_DEVICE KeyWalk(const PrefillParams& params, KeyStream<kKeys>& stream)
      : params_(params), stream_(stream), slots_(stream.ring) {}

  ATTNKIT_DEVICE void run(SegmentQueue& segments) {
    const DecodeParams& decode = params_.decode;
    segments.deal([&](auto announce) {
      const auto claim = [](int* counter) {
        return uniform(lane_index() == 0 ? atomicAdd(counter, 1) : 0);
      };
      claim_segments(decode, params_.schedule, claim, [&](Segment segment) {
        const Unit& unit = segment.parts.unit;
        if (segment.faulty) {
          segment.tiles = {};
        } else if (has_mask()) {
          segment.tiles = {0, count_visible(unit)};
        }
        segment.tiles = PrefillSchedule::cut(segment, segment.tiles);
        const Segment& announced = announce(segment);
        if (announced.tiles.size() == 0) return;
        has_mask() ? walk_mask(announced) : walk_band(announced);
      });
    });
    stream_.tiles[slots_.acquire()].kv_head = -1;
    slots_.publish();
  }

 private:
  static constexpr int kCells = kKeys / kKeysPerCell;
  static_assert(kCells == 1 || kCells == 2);

  ATTNKIT_DEVICE bool has_mask() const {
    return kMayHaveMask && params_.decode.mask.step_count > 0;
  }

  /// Keeps a bit for the first cell of each tile.
  ATTNKIT_DEVICE static Coverage of_tiles(Coverage cells) {
    if (kCells == 1) return cells;
    return {(cells.any | cells.any >> 1) & 0x55555555, cells.all & cells.all >> 1};
  }

  ATTNKIT_DEVICE int count_visible(const Unit& unit) const {
    int count = 0;
    UnitSight(params_.decode, unit, kRows).for_each_coverage([&](int, Coverage cells) {
      count += __popc(of_tiles(cells).any);
    });
    return count;
  }

  ATTNKIT_DEVICE void walk_band(const Segment& segment) {
    const DecodeSchedule& schedule = params_.decode.schedule;
    const Unit& unit = segment.parts.unit;
    const Range tokens = schedule.tokens_of(unit, kRows);
    const Range open{schedule.band.keys_of(unit.sequence, tokens.end - 1).begin,
                     schedule.band.keys_of(unit.sequence, tokens.begin).end};
    const Range seen = schedule.band.keys_of(unit.sequence);
    for (int tile = segment.tiles.begin; tile < segment.tiles.end; ++tile) {
      const int first = tile * kKeys;
      put(unit, {first, first < open.begin || first + kKeys > open.end},
          bits_of(seen, first + lane_index() * kKeysPerWord));
    }
  }

  /// The segment's `tiles` count the visible ones.
  ATTNKIT_DEVICE void walk_mask(const Segment& segment) {
    const UnitSight sight(params_.decode, segment.parts.unit, kRows);
    int passed = 0;
    sight.for_each_coverage([&](int first_cell, Coverage cells) {
      for (Coverage left = of_tiles(cells); left.any != 0; left.any &= left.any - 1) {
        if (!segment.tiles.contains(passed++)) continue;
        const int cell = __ffs(left.any) - 1, first = (first_cell + cell) * kKeysPerCell;
        const bool partial = (left.all >> cell & 1) == 0;
        std::uint32_t seen = ~0U;
#pragma unroll 1
        for (int word = 0; partial && word < KeyTileId<kKeys>::kWords; ++word) {
          const std::uint32_t bits = sight.bits(first / kKeysPerWord + word);
          if (word == lane_index()) seen = bits;
        }
        put(segment.parts.unit, {first, partial}, seen);
      }
    });
  }

  /// Lane n has word n of the keys that are `seen`.
  ATTNKIT_DEVICE void put(const Unit& unit, Step step, std::uint32_t seen) {
    KeyTileId<kKeys>& tile = stream_.tiles[slots_.acquire()];
    if (lane_index() < KeyTileId<kKeys>::kWords) tile.seen[lane_index()] = seen;
    if (lane_index() == 0) {
      tile.step = step;
      tile.kv_head = unit.kv_head;
    }
    __syncwarp();
    if (params_.run_length > 0) {
      look_up<1>(tile, unit.sequence.index, step, params_.run_length);
    } else {
      look_up<kKeys / kWarpSize>(tile, unit.sequence.index, step, 1);
    }
    slots_.publish();
  }

  /// Finds the page of each `run` of rows. A lane asks for all of its own before it waits for any.
  template <int kRounds>
  ATTNKIT_DEVICE void look_up(KeyTileId<kKeys>& tile, int sequence, Step step, int run) const {
    const DecodeSchedule& schedule = params_.decode.schedule;
    PageId ids[kRounds];
    bool needed[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = (round * kWarpSize + lane_index()) * run;
      needed[round] = row < kKeys && (!step.partial || tile.sees_any(row, run));
      if (!needed[round]) continue;
      ids[round] = {schedule.cache, sequence, (step.first_key + row) / schedule.page_size};
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      tile.pages[round * kWarpSize + lane_index()] =
          needed[round] ? ids[round].checked(schedule.cache) : -1;
    }
  }

  const PrefillParams& params_;
  KeyStream<kKeys>& stream_;
  RingWriter<KeyStream<kKeys>::kDepth> slots_;
};

}  // namespace attnkit::gpu::sm90
