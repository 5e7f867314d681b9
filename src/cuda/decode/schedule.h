// Split-KV decoding. As in Stream-K, blocks get equal shares of the total work, here from lengths
// that only the device knows.
//
// A unit is 64 rows of one KV head of one sequence, a row being one query head of one token. The
// key tiles of all units are laid end to end on a line, and each team of blocks takes an equal
// stretch. A team's blocks take the same tokens of neighbouring KV heads, which lie side by side in
// memory. A unit that is cut leaves partial results, which are then merged.
//
// A short step spends microseconds on fetching and running this code, so `kPlain` leaves out all
// that `is_plain` rules out.
#pragma once

#include <climits>
#include <cstdint>
#include <type_traits>

#include "core/cache/problem.h"
#include "cuda/runtime/divisor.h"
#include "cuda/schedule/relay.h"
#include "cuda/schedule/tiling.h"

namespace attnkit::gpu {

inline constexpr int kUnitRows = 64;
inline constexpr int kDecodeKeys = 64;

struct Unit {
  Sequence sequence;
  int kv_head = 0;
  int first_row = 0;
};

/// Where the partial results of a unit lie. There are none unless `count` is above 1.
struct UnitParts {
  Unit unit;
  int count = 0;
  int first_slot = 0, second_slot = 0, slot_stride = 1;

  [[nodiscard]] ATTNKIT_HOST_DEVICE int slot(int part) const {
    return part == 0 ? first_slot : second_slot + (part - 1) * slot_stride;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int part_in(int slot) const {
    return slot == first_slot ? 0 : (slot - second_slot) / slot_stride + 1;
  }
};

/// One block's part of a unit.
struct Segment {
  UnitParts parts;
  int part = 0;
  Range tiles;  ///< or their places in a listing that covers the sequence
  Range keys;   ///< those that the band shows to any row of the unit
  bool faulty = false;
  bool takes_baton = false, passes_baton = false;  ///< where a relay cuts it
};

/// Finds the segments of a share that fall to one leg of a relay. It is shown all, in their order.
class LegOfShare {
 public:
  /// A share with fewer tiles is not worth the microsecond that it takes to see whether to cut it.
  static constexpr int kFewestTiles = 32;

  ATTNKIT_HOST_DEVICE LegOfShare(const Relay& relay, const Leg& leg, std::int64_t quota)
      : own_(relay.steps_of(leg, static_cast<int>(min_of<std::int64_t>(quota, kMaxLength)))) {
    if (!leg.passes_baton) own_.end = INT_MAX;
  }

  /// Trims a segment to the leg's tiles. False if the other leg has it all.
  ATTNKIT_HOST_DEVICE bool takes(Segment& segment) {
    const int size = segment.tiles.size(), first = segment.tiles.begin;
    const Range at{place_, place_ + size};
    place_ = min_of(at.end + 1, int{kMaxLength});
    if (at.begin >= own_.end || max_of(at.end, at.begin + 1) <= own_.begin) return false;
    segment.takes_baton = at.begin < own_.begin;
    segment.passes_baton = at.end > own_.end;
    if (segment.takes_baton) segment.tiles.begin = first + (own_.begin - at.begin);
    if (segment.passes_baton) segment.tiles.end = first + (own_.end - at.begin);
    return true;
  }

 private:
  Range own_;
  int place_ = 0;
};

/// The tiles that may be visible under a mask: a list for each sequence, or each of its KV heads.
/// A sequence's lists are padded to one size, of at least 1, with a tile past its keys.
struct TileListing {
  /// The union over more queries would take long to find, and leave little out.
  static constexpr int kMostTokens = 64;

  int* sizes = nullptr;
  int* tiles = nullptr;
  int per_sequence = 1, capacity = 0;

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool covers(const Sequence& sequence) const {
    return sizes != nullptr && Range{1, kMostTokens + 1}.contains(sequence.q_len) &&
           sequence.k_len > 0;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int* list_of(const Unit& unit) const {
    const int index = unit.sequence.index * per_sequence + (per_sequence > 1 ? unit.kv_head : 0);
    return tiles + std::int64_t{index} * capacity;
  }
};

struct DecodeSchedule {
  /// A batch-invariant call cuts a unit at places that depend on its own sequence alone. It cuts
  /// only those of a few tokens, which bounds the memory for partial results.
  static constexpr int kMaxFixedParts = 16, kMinFixedTiles = 16, kMaxFixedTokens = 4;
  static constexpr int kMaxPlainSequences = 256;

  /// One sequence's stretch of the line.
  struct Stretch {
    Sequence sequence;
    bool faulty = false;
    int row_tiles = 1;
    int width = 1;  ///< no unit has more key tiles
    int span = 2;   ///< a unit's length on the line
  };

  /// A team's stretch of the line, and the first sequence that reaches into it.
  struct Share {
    std::int64_t quota = 1;
    std::int64_t sequence_start = 0;
    int first_sequence = 0;
  };

  SequenceTable queries;
  CacheIndex cache;             ///< with no lengths, every sequence has `queries.extent.k_len` keys
  const int* faulty = nullptr;  ///< for each sequence, if they were checked beforehand
  Band band;
  Divisor page_size;  ///< the cache's, again
  int kv_heads = 1;
  Divisor group, teams, team_size;
  Divisor teams_per_unit;  ///< 1 unless they divide evenly
  int fixed_parts = 0;     ///< the most that a unit has in a batch-invariant call; otherwise 0
  int most_tokens = kMaxLength;  ///< a sequence with more is left out
  TileListing listing;

  /// Takes the largest teams that leave almost none of `available` blocks idle. A few teams are
  /// given up if that lets an even batch be cut only between units, or each unit at the same
  /// places.
  void form_teams(int available) {
    constexpr int kBlocksForEachIdle = 32;
    int size = min_of(kv_heads, available);
    while (kv_heads % size != 0 || available % size * kBlocksForEachIdle > available) --size;
    team_size = size;
    teams = available / team_size;
    const std::int64_t units = std::int64_t{queries.count} * (kv_heads / team_size);
    for (int fewer = teams; (teams - fewer) * kBlocksForEachIdle <= teams && fewer > 0; --fewer) {
      if (units % fewer == 0 || fewer % units == 0) {
        teams = fewer;
        if (units > 0 && units < fewer) teams_per_unit = fewer / static_cast<int>(units);
        return;
      }
    }
  }

  /// Whether the sequences are few, unpacked and of one unit for each KV head, and the line is
  /// short.
  [[nodiscard]] bool is_plain() const {
    return queries.count <= kMaxPlainSequences && queries.packed == nullptr && fixed_parts == 0 &&
           listing.sizes == nullptr && queries.extent.q_len * group <= kUnitRows &&
           std::int64_t{queries.count} * kv_heads * (most_keys() / kDecodeKeys + 2) <= kMaxLength;
  }

  [[nodiscard]] int most_keys() const {
    return cache.lengths.data != nullptr ? cache.max_k_len : queries.extent.k_len;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int blocks() const { return teams * team_size; }

  /// The schedule writes this many `UnitParts`: one for each slot, or each sequence and KV head.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int records() const {
    return fixed_parts > 0 ? queries.count * kv_heads : 2 * blocks();
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t slots() const {
    return std::int64_t{records()} * max_of(fixed_parts, 1);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int record_of_slot(int slot) const {
    return fixed_parts > 0 ? slot / fixed_parts : slot;
  }

  template <bool kPlain = false>
  [[nodiscard]] ATTNKIT_HOST_DEVICE CacheIndex::Entry entry(int index) const {
    const Sequence sequence = kPlain ? queries.unpacked(index) : queries[index];
    if (cache.lengths.data == nullptr) return {sequence, sequence.k_len, true};
    return cache.entry(sequence);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool is_faulty(const CacheIndex::Entry& entry) const {
    return !entry.well_formed || (faulty != nullptr && faulty[entry.sequence.index] != 0);
  }

  template <bool kPlain = false>
  [[nodiscard]] ATTNKIT_HOST_DEVICE Stretch stretch(int index) const {
    const CacheIndex::Entry found = entry<kPlain>(index);
    Stretch result{found.sequence, is_faulty(found)};
    Sequence& sequence = result.sequence;
    if (result.faulty) sequence.k_len = 0;
    if (!kPlain && sequence.q_len > most_tokens) sequence.q_len = sequence.k_len = 0;
    const int band_tiles = max_of(band.high - band.low + kUnitRows, 0) / kDecodeKeys + 2;
    if (!kPlain) result.row_tiles = max_of(ceil_div(sequence.q_len * group, kUnitRows), 1);
    result.width =
        !kPlain && listing.covers(sequence)
            ? listing.sizes[index]
            : clamp_to(tiles_of(seen_keys(sequence, {0, sequence.q_len})).size(), 1, band_tiles);
    // Starting and finishing a unit costs about as much as a tile. Where teams share units, a
    // multiple of their number keeps each team of an even batch within one unit.
    const int places = result.width + max_of(teams_per_unit - 1, 1);
    result.span = places - places % teams_per_unit;
    return result;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t length_of(const Stretch& stretch) const {
    return std::int64_t{stretch.row_tiles} * (kv_heads / team_size) * stretch.span;
  }

  template <class Place>
  [[nodiscard]] ATTNKIT_HOST_DEVICE Place quota_for(Place line_length) const {
    return max_of<Place>((line_length + teams - 1) / teams, 2);
  }

  /// The keys that the band shows to any of `tokens`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Range seen_keys(const Sequence& sequence, Range tokens) const {
    if (tokens.size() == 0 || band.low > band.high) return {};
    return {band.keys_of(sequence, tokens.begin).begin, band.keys_of(sequence, tokens.end - 1).end};
  }

  /// The tokens of a unit of `unit_rows`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Range tokens_of(const Unit& unit, int unit_rows) const {
    return {unit.first_row / group,
            min_of(ceil_div(unit.first_row + unit_rows, group), unit.sequence.q_len)};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Range keys_of(const Unit& unit, int unit_rows) const {
    return seen_keys(unit.sequence, tokens_of(unit, unit_rows));
  }

  template <bool kPlain = false, class Visit>
  ATTNKIT_HOST_DEVICE void for_each_segment(int block, const Share& share, Visit visit) const {
    const int team = block / team_size;
    using Place = std::conditional_t<kPlain, int, std::int64_t>;
    const auto quota = static_cast<Place>(share.quota);
    const Place begin = team * quota, end = begin + quota;
    auto start = static_cast<Place>(share.sequence_start);
    for (int index = share.first_sequence; index < queries.count && start < end; ++index) {
      const Stretch of = stretch<kPlain>(index);
      const Place next_start = start + static_cast<Place>(length_of(of));
      auto number = begin > start ? static_cast<int>((begin - start) / of.span) : 0;
      for (start += Place{number} * of.span; start < min_of(end, next_start);
           start += of.span, ++number) {
        const Range owned{static_cast<int>(max_of<Place>(begin - start, 0)),
                          static_cast<int>(min_of<Place>(end - start, of.width))};
        UnitParts parts{unit_of(of, number, block % team_size)};
        Range taken;  // which of the unit's parts this block takes
        const int fixed_tiles = !kPlain && fixed_parts > 0 ? fixed_part_tiles(of) : 0;
        if (fixed_tiles > 0) {
          parts.count = ceil_div(of.width, fixed_tiles);
          parts.first_slot = (index * kv_heads + parts.unit.kv_head) * fixed_parts;
          parts.second_slot = parts.first_slot + 1;
          taken = {ceil_div(owned.begin, fixed_tiles), ceil_div(owned.end, fixed_tiles)};
        } else if (owned.size() > 0) {
          const int part = team - static_cast<int>(start / quota);
          const int first_block = block - part * team_size;
          parts.count = static_cast<int>((start + of.width - 1) / quota) - team + part + 1;
          parts.first_slot = blocks() + first_block;
          parts.second_slot = first_block + team_size;
          parts.slot_stride = team_size;
          taken = {part, part + 1};
        }
        for (int part = taken.begin; part < taken.end; ++part) {
          const Range fixed{part * fixed_tiles, (part + 1) * fixed_tiles};
          visit(segment_of<kPlain>(parts, part, fixed_tiles > 0 ? fixed : owned, of));
        }
      }
      start = next_start;
    }
  }

  /// Of the tile that a segment has `at` some place.
  template <bool kPlain = false>
  [[nodiscard]] ATTNKIT_HOST_DEVICE int first_key(const Segment& segment, int at) const {
    const Unit& unit = segment.parts.unit;
    return (!kPlain && listing.covers(unit.sequence) ? listing.list_of(unit)[at] : at) *
           kDecodeKeys;
  }

  /// Which record the block that takes a segment writes, or -1 for none. In a call that is not
  /// batch-invariant, a block has the slots `block` and `block + blocks()`, and clears both first.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int record_of(const Segment& segment) const {
    const UnitParts& parts = segment.parts;
    if (fixed_parts == 0) return parts.count > 1 ? parts.slot(segment.part) : -1;
    return segment.part == 0 && parts.unit.first_row == 0 ? record_of_slot(parts.first_slot) : -1;
  }

 private:
  ATTNKIT_HOST_DEVICE static Range tiles_of(Range keys) {
    if (keys.size() == 0) return {};
    return {keys.begin / kDecodeKeys, ceil_div(keys.end, kDecodeKeys)};
  }

  ATTNKIT_HOST_DEVICE static int fixed_part_tiles(const Stretch& of) {
    if (of.row_tiles > 1 || of.sequence.q_len > kMaxFixedTokens) return of.width;
    return max_of(ceil_div(of.width, kMaxFixedParts), int{kMinFixedTiles});
  }

  /// Late and early rows alternate, so that any stretch of a causal prefill costs about the same.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Unit unit_of(const Stretch& of, int number, int member) const {
    if (of.row_tiles == 1) return {of.sequence, number * team_size + member, 0};
    const int rank = number % of.row_tiles;
    const int row_tile = rank % 2 == 0 ? rank / 2 : of.row_tiles - 1 - rank / 2;
    return {of.sequence, number / of.row_tiles * team_size + member, row_tile * kUnitRows};
  }

  template <bool kPlain>
  [[nodiscard]] ATTNKIT_HOST_DEVICE Segment segment_of(const UnitParts& parts, int part,
                                                       Range places, const Stretch& of) const {
    const Range keys = keys_of(parts.unit, kUnitRows);
    const bool listed = !kPlain && listing.covers(parts.unit.sequence);
    const Range all = listed ? Range{0, of.width} : tiles_of(keys);
    const Range tiles{all.begin + places.begin, min_of(all.begin + places.end, all.end)};
    return {parts, part, tiles, keys, of.faulty};
  }
};

}  // namespace attnkit::gpu
