// The order in which persistent blocks take their work: one kept tile of one head at a time.
//
// Heads are taken in sections whose passing arrays stay in L2. Within a section the longest tiles
// go first, so that the blocks finish together.
#pragma once

#include <cstdint>

#include "cuda/common/tiling.h"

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
  int tiles_per_line = 0;  ///< an upper bound when packed
  int tile_rows = 1;
  /// Tiles start this far before row 0, which moves a ragged tile to where it costs least.
  int overhang = 0;
  bool last_tile_first = false;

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
    // The short section goes first, where no imbalance is felt.
    const int short_lines = lines % lines_per_section;
    const int line_count = tiles();
    int first_line = 0, section_lines = short_lines;
    if (number >= short_lines * line_count) {
      const int section = (number - short_lines * line_count) / (lines_per_section * line_count);
      first_line = short_lines + section * lines_per_section;
      section_lines = lines_per_section;
    }
    const int in_section = number - first_line * line_count;
    const int rank = in_section / section_lines;
    const int line = first_line + in_section % section_lines;

    const TileId id = order != nullptr
                          ? order[rank]
                          : TileId{line / heads, last_tile_first ? line_count - 1 - rank : rank};
    return {sequences[id.sequence], line % heads, id.tile * tile_rows - overhang};
  }
};

/// As many lines as fit in the cache, but at least two tiles for each block, which is what
/// longest-first needs to even out a triangle.
inline int lines_per_section(int lines, int tiles_per_line, std::int64_t bytes_per_line,
                             std::int64_t cache_bytes, int blocks) {
  const std::int64_t fitting = cache_bytes / max_of<std::int64_t>(bytes_per_line, 1);
  const std::int64_t balancing = ceil_div(2 * blocks, max_of(tiles_per_line, 1));
  const auto sections = max_of<std::int64_t>(lines / max_of(fitting, balancing), 1);
  return static_cast<int>(max_of<std::int64_t>(ceil_div<std::int64_t>(lines, sections), 1));
}

}  // namespace attnkit::gpu
