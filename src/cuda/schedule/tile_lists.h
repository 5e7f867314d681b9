// For each tile of one axis, the tiles of the other that it meets, run-length coded. A word stands
// for 32 cells of that other axis, and a tile has the bit of its first cell.
#pragma once

#include <cstdint>

#include "core/mask/coverage.h"
#include "cuda/schedule/tiling.h"

namespace attnkit::gpu {

/// Each of these words has the same tiles, of which there is at least one.
struct alignas(16) TileRun {
  Range words;
  Coverage tiles;
};

/// Its runs are in order and do not overlap.
struct TileList {
  const TileRun* runs = nullptr;
  int size = 0;

  /// The last run that begins no later than `word`, or -1.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int find(int word) const {
    int found = -1;
    for (int end = size; end - found > 1;) {
      const int middle = (found + end) / 2;
      (runs[middle].words.begin <= word ? found : end) = middle;
    }
    return found;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Coverage at(int word) const {
    const int found = find(word);
    return found >= 0 && word < runs[found].words.end ? runs[found].tiles : Coverage{};
  }
};

struct TileLists {
  TileRun* runs = nullptr;  ///< `capacity` for each list
  int* sizes = nullptr;
  TileSlots slots;
  int head_stride = 0;  ///< 0 when all heads share the mask
  int capacity = 0;

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t index_of(const Sequence& sequence, int head,
                                                          int first) const {
    return std::int64_t{head} * head_stride + slots.first_of(sequence) + first / slots.tile_rows;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE TileList operator[](std::int64_t index) const {
    return {runs + index * capacity, sizes[index]};
  }
};

/// Memory is sized before the mask's values are known. A list that outgrows it ends in one long run
/// of partial tiles, which holds all the remaining ones and is slower but as right.
class TileListWriter {
 public:
  /// The other axis has `length` rows.
  ATTNKIT_HOST_DEVICE TileListWriter(const TileLists& lists, std::int64_t index, int length)
      : lists_(lists), index_(index), last_word_((length - 1) / kKeysPerCoverage) {}

  /// Words come in increasing order.
  ATTNKIT_HOST_DEVICE void append(int word, Coverage tiles) {
    if (tiles.any == 0) return;
    const bool repeats = size_ > 0 && word == open_.words.end && tiles.any == open_.tiles.any &&
                         tiles.all == open_.tiles.all;
    // The last word keeps a place of its own, or it would inherit tiles past the sequence's end.
    const bool has_room = size_ + (word < last_word_ ? 1 : 0) < lists_.capacity;
    if (repeats) {
      open_.words.end = word + 1;
    } else if (has_room) {
      open_ = {{word, word + 1}, tiles};
      ++size_;
    } else {
      open_ = {{open_.words.begin, word + 1}, {open_.tiles.any | tiles.any, 0}};
    }
    lists_.runs[index_ * lists_.capacity + size_ - 1] = open_;
  }

  ATTNKIT_HOST_DEVICE void close() const { lists_.sizes[index_] = size_; }

 private:
  const TileLists& lists_;
  std::int64_t index_;
  int last_word_, size_ = 0;
  TileRun open_;
};

}  // namespace attnkit::gpu
