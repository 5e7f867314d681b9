// The order in which persistent blocks take their work: one kept tile of one head at a time.
//
// Heads are taken in small sections, so that the blocks that read the same passing arrays run
// together and meet in L2. Within a section the longest tiles go first, and the last section is
// large enough for that to make the blocks finish together.
#pragma once

#include <cstdint>

#include "cuda/schedule/tiling.h"

namespace attnkit::gpu {

struct Work {
  Sequence sequence;
  int head = 0;
  int first = 0;  ///< the kept tile's first row or key
  int steps = 0;  ///< how many tiles pass by; negative when no work is left
};

struct TileId {
  int sequence = 0, tile = 0;
};

struct Schedule {
  int heads = 0;
  /// A line is a (sequence, head), or a head over all packed sequences.
  int lines = 0;
  int lines_per_section = 1;
  int closing_lines = 0;   ///< the size of the last section
  int tiles_per_line = 0;  ///< an upper bound when packed
  int tile_rows = 1;
  /// Tiles start this far before row 0, which moves a ragged tile to where it costs least.
  int overhang = 0;
  bool last_tile_first = false;
  /// The first tile of every line goes before all others.
  bool opens_with_first_tiles = false;

  /// Packed sequences only: their tiles, longest first, and how many there are.
  const TileId* order = nullptr;
  const int* order_size = nullptr;
  /// Starts at 0 and hands out work numbers. When null, blocks take equal shares.
  int* next_number = nullptr;

  [[nodiscard]] ATTNKIT_HOST_DEVICE int tiles() const {
    return order != nullptr ? *order_size : tiles_per_line;
  }

  /// For `number` below `lines * tiles()`. Leaves `steps` to the caller.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Work work(const SequenceTable& sequences, int number) const {
    const auto [line, rank] = place_of(number);
    const TileId id = order != nullptr
                          ? order[rank]
                          : TileId{line / heads, last_tile_first ? tiles() - 1 - rank : rank};
    return {sequences[id.sequence], line % heads, id.tile * tile_rows - overhang};
  }

 private:
  struct Place {
    int line, rank;
  };

  [[nodiscard]] ATTNKIT_HOST_DEVICE Place place_of(int number) const {
    const int opening = opens_with_first_tiles ? 1 : 0;
    if (number < opening * lines) return {number, 0};
    number -= opening * lines;

    const int ranks = tiles() - opening, closing_line = lines - closing_lines;
    int first_line = closing_line, section_lines = closing_lines;
    if (number < closing_line * ranks) {
      first_line = number / (lines_per_section * ranks) * lines_per_section;
      section_lines = min_of(lines_per_section, closing_line - first_line);
    }
    const int in_section = number - first_line * ranks;
    return {first_line + in_section % section_lines, opening + in_section / section_lines};
  }
};

}  // namespace attnkit::gpu
