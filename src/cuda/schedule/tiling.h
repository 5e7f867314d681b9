// How sequences are cut into tiles, and which tiles meet under a band.
//
// A block keeps one tile of an axis on chip while the tiles of the other axis pass by.
#pragma once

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

/// What query or key `at` meets on the other axis.
ATTNKIT_HOST_DEVICE Range across(const Band& band, const Sequence& sequence, Axis axis, int at) {
  return axis == Axis::kQueries ? band.keys_of(sequence, at) : band.rows_of(sequence, at);
}

/// All the sequences of a call.
struct SequenceTable {
  int count = 0;
  Sequence extent;                   ///< the lengths of the arrays' own axes
  const Sequence* packed = nullptr;  ///< checked: in bounds, in order and disjoint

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

  static TileSlots of(int sequences, bool packed, Axis axis, int length, int tile_rows) {
    if (packed) return {axis, tile_rows, 1, length / tile_rows + sequences};
    const int tiles = ceil_div(length, tile_rows);
    return {axis, tile_rows, tiles, tiles * sequences};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int first_of(const Sequence& sequence) const {
    return begin_of(sequence, axis) / tile_rows + sequence.index * per_sequence;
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
    return {sequence, tile < 0 ? kMaxLength : tile * tile_rows};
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
