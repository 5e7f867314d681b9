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
    return of_ranges(tile, [&](int row) {
      Range seen = across(band, tile.sequence, kRows, row);
      if (kRows == Axis::kKeys && row >= tile.sequence.k_len) seen.end = 0;
      return seen;
    });
  }

  template <Axis kRows>
  ATTNKIT_DEVICE static Visibility of(const MaskProgram& program, const ScoreTile<kRows>& tile) {
    const Sequence& sequence = tile.sequence;
    if (program.is_one_range()) {
      bool has_gaps = false;
      // Rows past the sequence's end repeat its last, so that no branch keeps the reads apart.
      const auto keys_of = [&](int query) {
        const Reach reach = program.one_range(sequence, tile.head, min(query, sequence.q_len - 1));
        has_gaps |= reach.has_gaps;
        return reach.keys;
      };
      Visibility visible;
      if constexpr (kRows == Axis::kQueries) {
        visible = of_ranges(tile, keys_of);
      } else {
        visible = of_words(tile, [&](int query, int key) {
          return bits_of(keys_of(query), key / 32 * 32) & (query < sequence.q_len ? ~0U : 0);
        });
      }
      if (!__any_sync(kAllLanes, has_gaps)) return visible;
    }
    return of_words(tile, [&](int query, int key) {
      return query < sequence.q_len ? program.bits(sequence, tile.head, query, key / 32) : 0;
    });
  }

  /// Hides scores in a part of the tile that starts at `first_column`.
  template <int kWidth>
  ATTNKIT_DEVICE void apply(Accumulator<kWidth>& scores, int first_column = 0) const {
    scores.for_each([&](float& score, int half, int offset) {
      const int column = first_column + offset;
      if ((words[half][column / 32] >> column % 32 & 1) == 0) score = -kInfinity;
    });
  }

 private:
  /// `columns_of(row)` gives what a row sees.
  template <Axis kRows, class ColumnsOf>
  ATTNKIT_DEVICE static Visibility of_ranges(const ScoreTile<kRows>& tile, ColumnsOf columns_of) {
    const Range seen[2] = {columns_of(tile.row(0)), columns_of(tile.row(1))};
    Visibility visible;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        visible.words[half][word] = bits_of(seen[half], tile.column(32 * word));
      }
    }
    return visible;
  }

  /// Each lane calls `bits(query, key)` for the 32 keys around one, and the warp deals them out.
  template <Axis kRows, class Bits>
  ATTNKIT_DEVICE static Visibility of_words(const ScoreTile<kRows>& tile, Bits bits) {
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
      std::uint32_t columns[kWords];
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        columns[word] = bits(tile.first_column + 32 * word + lane, tile.first_row);
      }
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        deal(word, transpose_bits(columns[word]), tile.first_row % 32);
      }
    }
    return visible;
  }
};

}  // namespace attnkit::gpu
