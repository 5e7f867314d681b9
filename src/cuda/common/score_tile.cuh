// Where a warp's scores lie in the score matrix, and which of them are hidden.
#pragma once

#include "core/mask_program.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/tiling.h"

namespace attnkit::gpu {

/// The fragment's rows run along `kRows`: queries for the scores, keys for their transpose.
template <Axis kRows>
struct ScoreTile {
  const Sequence& sequence;
  int head;
  int first_row;  ///< the warp's
  int first_column;

  ATTNKIT_DEVICE int row(int half) const { return first_row + thread_row() + 8 * half; }
  ATTNKIT_DEVICE int column(int offset) const { return first_column + thread_column() + offset; }
  ATTNKIT_DEVICE int query(int half, int offset) const {
    return kRows == Axis::kQueries ? row(half) : column(offset);
  }
  ATTNKIT_DEVICE int key(int half, int offset) const {
    return kRows == Axis::kQueries ? column(offset) : row(half);
  }
  ATTNKIT_DEVICE ScoreTile shifted(int columns) const {
    return {sequence, head, first_row, first_column + columns};
  }
};

/// Bit n of a row's words says whether the score n columns right of the thread's first is visible.
template <int kColumns>
struct Visibility {
  static constexpr int kWords = ceil_div(kColumns, 32);

  std::uint32_t words[2][kWords];

  ATTNKIT_DEVICE static Visibility everything() {
    Visibility visible;
    memset(visible.words, 0xFF, sizeof(visible.words));
    return visible;
  }

  template <Axis kRows>
  ATTNKIT_DEVICE static Visibility of(const Band& band, const ScoreTile<kRows>& tile) {
    Visibility visible;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Range seen = across(band, tile.sequence, kRows, tile.row(half));
      if (kRows == Axis::kKeys && tile.row(half) >= tile.sequence.k_len) seen.end = 0;
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        visible.words[half][word] = bits_of(seen, tile.column(32 * word));
      }
    }
    return visible;
  }

  /// Each lane evaluates the program for one query and 32 keys, and the warp deals the words out.
  template <Axis kRows>
  ATTNKIT_DEVICE static Visibility of(const MaskProgram& program, const ScoreTile<kRows>& tile) {
    const auto bits = [&](int query, int key) {
      return query < tile.sequence.q_len ? program.bits(tile.sequence, tile.head, query, key / 32)
                                         : 0;
    };
    Visibility visible;
    const auto deal = [&](int word, std::uint32_t rows, int first_lane) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int lane = first_lane + thread_row() + 8 * half;
        visible.words[half][word] = __shfl_sync(kAllLanes, rows, lane) >> thread_column();
      }
    };
    const int lane = lane_index();
    if constexpr (kRows == Axis::kQueries) {
#pragma unroll
      for (int word = 0; word < kWords; word += 2) {
        const auto rows =
            bits(tile.first_row + lane % 16, tile.first_column + 32 * (word + lane / 16));
        deal(word, rows, 0);
        deal(word + 1, rows, 16);
      }
    } else {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const auto columns = bits(tile.first_column + 32 * word + lane, tile.first_row);
        deal(word, transpose_bits(columns), tile.first_row % 32);
      }
    }
    return visible;
  }

  /// Hides scores in a part of the tile that starts at `first_column`.
  template <int kWidth>
  ATTNKIT_DEVICE void apply(Accumulator<kWidth>& scores, int first_column = 0) const {
    scores.for_each([&](float& score, int half, int offset) {
      const int column = first_column + offset;
      if ((words[half][column / 32] >> column % 32 & 1) == 0) score = -kInfinity;
    });
  }
};

}  // namespace attnkit::gpu
