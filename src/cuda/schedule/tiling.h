// How sequences are cut into tiles, and which tiles meet under a band.
//
// A block keeps one tile of an axis on chip while the tiles of the other axis pass by.
#pragma once

#include <bit>
#include <cstdint>

#include "core/mask/band.h"

namespace attnkit::gpu {

enum class Axis : std::uint8_t { kQueries, kKeys };

ATTNKIT_HOST_DEVICE constexpr Axis other(Axis axis) {
  return axis == Axis::kQueries ? Axis::kKeys : Axis::kQueries;
}

ATTNKIT_HOST_DEVICE int begin_of(const Sequence& sequence, Axis axis) {
  return axis == Axis::kQueries ? sequence.q_begin : sequence.k_begin;
}

ATTNKIT_HOST_DEVICE int length_of(const Sequence& sequence, Axis axis) {
  return axis == Axis::kQueries ? sequence.q_len : sequence.k_len;
}

ATTNKIT_HOST_DEVICE int longer_side(const Sequence& sequence) {
  return max_of(sequence.q_len, sequence.k_len);
}

/// What query or key `at` meets on the other axis.
ATTNKIT_HOST_DEVICE Range across(const Band& band, const Sequence& sequence, Axis axis, int at) {
  return axis == Axis::kQueries ? band.keys_of(sequence, at) : band.rows_of(sequence, at);
}

/// All the sequences of a call.
struct SequenceTable {
  int count = 0;
  Sequence extent;                   ///< the lengths of the arrays' own axes
  const Sequence* packed = nullptr;  ///< checked: in bounds, in order and disjoint
  /// Packed sequences with no longer side than this have no tiles, as another kernel takes them.
  int short_limit = -1;

  /// The table ends with the length of its longest side.
  [[nodiscard]] ATTNKIT_HOST_DEVICE const int& longest() const { return packed[count].q_len; }

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool has_no_tiles() const {
    return short_limit >= 0 && longest() <= short_limit;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool has_tiles(const Sequence& sequence) const {
    return longer_side(sequence) > short_limit;
  }

  ATTNKIT_HOST_DEVICE Sequence operator[](int index) const {
    return packed != nullptr ? packed[index] : unpacked(index);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Sequence unpacked(int index) const {
    return {index, 0, extent.q_len, 0, extent.k_len};
  }
};

/// Numbers the tiles of all sequences without a prefix sum, leaving a few numbers unused.
struct TileSlots {
  struct Tile {
    Sequence sequence;
    int first = 0;  ///< past the sequence's end for an unused slot
  };

  Axis axis = Axis::kQueries;
  int tile_rows = 1;
  int per_sequence = 0;  ///< 0 makes all sequences share their slots
  int count = 0;
  /// A packed sequence takes one number more than its whole tiles. If only long ones have tiles,
  /// there is such a number for each 2^bits queries and keys.
  int spare_bits = 31;

  /// Each sequence that has tiles has `least` queries and keys together.
  static TileSlots of_long(const SequenceTable& sequences, Axis axis, int tile_rows, int least) {
    const Sequence& all = sequences.extent;
    const int bits = std::bit_width(static_cast<unsigned>(least)) - 1;
    return {axis, tile_rows, 0,
            length_of(all, axis) / tile_rows + ((all.q_len + all.k_len) >> bits), bits};
  }

  static TileSlots of(int sequences, bool packed, Axis axis, int length, int tile_rows) {
    if (packed) return {axis, tile_rows, 1, length / tile_rows + sequences};
    const int tiles = ceil_div(length, tile_rows);
    return {axis, tile_rows, tiles, tiles * sequences};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int first_of(const Sequence& sequence) const {
    return begin_of(sequence, axis) / tile_rows + sequence.index * per_sequence +
           ((sequence.q_begin + sequence.k_begin) >> spare_bits);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Tile find(const SequenceTable& sequences, int slot) const {
    int index = 0;
    if (sequences.packed == nullptr) {
      index = per_sequence == 0 ? 0 : slot / per_sequence;
    } else {
      for (int end = sequences.count; end - index > 1;) {
        const int middle = (index + end) / 2;
        (first_of(sequences[middle]) <= slot ? index : end) = middle;
      }
    }
    const Sequence sequence = sequences[index];
    const int tile = slot - first_of(sequence);
    return {sequence, tile < 0 || !sequences.has_tiles(sequence) ? kMaxLength : tile * tile_rows};
  }
};

struct PassingTile {
  int first = -1;
  bool partial = false;

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool exists() const { return first >= 0; }
};

/// The passing tiles that a kept tile meets under a band.
template <Axis kKept, int kKeptRows, int kPassingRows>
class BandWalk {
 public:
  ATTNKIT_HOST_DEVICE BandWalk(const Band& band, const Sequence& sequence, int first)
      : band_(band), sequence_(sequence), first_(first) {
    const int end = min_of(first + kKeptRows, length_of(sequence, kKept));
    const Range of_first = across(band, sequence, kKept, max_of(first, 0));
    const Range of_last = across(band, sequence, kKept, end - 1);
    if (of_first.begin < of_last.end) {
      tiles_ = {of_first.begin / kPassingRows, ceil_div(of_last.end, kPassingRows)};
    }
    // Results for rows past the end are dropped, but keys past the end would add to dq.
    if (kKept == Axis::kQueries || end == first + kKeptRows) {
      full_ = {ceil_div(of_last.begin, kPassingRows), max_of(of_first.end, 0) / kPassingRows};
    }
  }

  /// Leaves out the tiles outside `rows`, whose ends are multiples of the tile size.
  [[nodiscard]] ATTNKIT_HOST_DEVICE BandWalk within(Range rows) const {
    BandWalk part = *this;
    part.tiles_ = {max_of(tiles_.begin, rows.begin / kPassingRows),
                   min_of(tiles_.end, rows.end / kPassingRows)};
    return part;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int count() const { return tiles_.size(); }

  /// Calls `visit(first, partial)` from the last tile down.
  template <class Visit>
  ATTNKIT_HOST_DEVICE void for_each(Visit visit) const {
    for (int tile = tiles_.end - 1; tile >= tiles_.begin; --tile) {
      visit(tile * kPassingRows, !full_.contains(tile));
    }
  }

  /// The same walk a step at a time. `end` is a multiple of the tile size.
  [[nodiscard]] ATTNKIT_HOST_DEVICE PassingTile last_before(int end) const {
    const int tile = min_of(end / kPassingRows, tiles_.end) - 1;
    if (tile < tiles_.begin) return {};
    return {tile * kPassingRows, !full_.contains(tile)};
  }

  /// Where the full tiles start, if there are any.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int first_full() const { return full_.begin * kPassingRows; }

  /// How many earlier kept tiles also meet the passing tile that starts at `passing`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int turn(int passing) const {
    return first_ / kKeptRows - across(band_, sequence_, other(kKept), passing).begin / kKeptRows;
  }

 private:
  const Band& band_;
  const Sequence& sequence_;
  int first_;
  Range tiles_, full_;
};

}  // namespace attnkit::gpu
