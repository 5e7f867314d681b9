// Where a warp's scores lie in the score matrix, and which of them are hidden.
#pragma once

#include "core/mask/program.h"
#include "cuda/ptx/instructions.cuh"
#include "cuda/schedule/workload.h"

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

/// Queries past the sequence's end repeat its last, so that no branch keeps the reads apart.
template <Axis kRows>
ATTNKIT_DEVICE Reach reach_of(const MaskProgram& program, int leaf, const ScoreTile<kRows>& tile,
                              int query) {
  return program.reach(leaf, tile.sequence, tile.head, min(query, tile.sequence.q_len - 1));
}

/// Up to two ranges of keys for each of a thread's two queries, which hold for all the tiles that
/// pass by. Each of the four lanes that share those queries has one.
struct RowRanges {
  Range keys;            ///< of row `lane % 2` and leaf `lane / 2 % 2`
  bool say_all = false;  ///< for the whole warp; or else the mask is more than that

  ATTNKIT_DEVICE RowRanges(const MaskProgram& program, const ScoreTile<Axis::kQueries>& tile) {
    const bool two = program.is_two_ranges();
    if (!two && !program.is_one_range()) return;
    // Hoisted addresses would make the loop with modifiers spill its running sums.
    const unsigned lane = unhoisted_thread() % kWarpSize;
    const int row = tile.first_row + lane / kLanesPerRow + lane % 2 * 8;
    const Reach own = reach_of(program, two ? lane / 2 % 2 : 0, tile, row);
    keys = own.keys;
    say_all = !__any_sync(kAllLanes, own.has_gaps);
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

  ATTNKIT_DEVICE static Visibility of(const MaskProgram& program,
                                      const ScoreTile<Axis::kQueries>& tile) {
    return of(program, tile, RowRanges(program, tile));
  }

  ATTNKIT_DEVICE static Visibility of(const MaskProgram& program,
                                      const ScoreTile<Axis::kQueries>& tile,
                                      const RowRanges& ranges) {
    if (!ranges.say_all) return of_expression(program, tile);
    const bool is_union = program.steps[2] == MaskProgram::Step::kEither;
    Visibility visible;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const std::uint32_t own = bits_of(ranges.keys, tile.first_column + 32 * word);
      const std::uint32_t other = __shfl_xor_sync(kAllLanes, own, 2);
      const std::uint32_t row = is_union ? own | other : own & other;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        visible.words[half][word] =
            __shfl_sync(kAllLanes, row, half, kLanesPerRow) >> thread_column();
      }
    }
    return visible;
  }

  ATTNKIT_DEVICE static Visibility of(const MaskProgram& program,
                                      const ScoreTile<Axis::kKeys>& tile) {
    if (program.is_one_range()) {
      std::uint32_t keys[kWords];
      bool has_gaps = false;
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const int query = tile.first_column + 32 * word + lane_index();
        const Reach reach = reach_of(program, 0, tile, query);
        keys[word] =
            bits_of(reach.keys, tile.first_row / 32 * 32) & (query < tile.sequence.q_len ? ~0U : 0);
        has_gaps |= reach.has_gaps;
      }
      if (!__any_sync(kAllLanes, has_gaps)) return dealt(tile, keys);
    }
    return of_expression(program, tile);
  }

  /// Hides scores in a part of the tile that starts at `first_column`.
  template <int kWidth>
  ATTNKIT_DEVICE void apply(Accumulator<kWidth>& scores, int first_column = 0,
                            float hidden = -kInfinity) const {
    scores.for_each([&](float& score, int half, int offset) {
      const int column = first_column + offset;
      if ((words[half][column / 32] >> column % 32 & 1) == 0) score = hidden;
    });
  }

 private:
  /// How many words of 32 keys each lane works out for its warp.
  template <Axis kRows>
  static constexpr int kLaneWords = kRows == Axis::kQueries ? kWords / 2 : kWords;

  template <Axis kRows>
  ATTNKIT_DEVICE static Visibility of_expression(const MaskProgram& program,
                                                 const ScoreTile<kRows>& tile) {
    constexpr int kCount = kLaneWords<kRows>;
    const int lane = lane_index();
    std::uint32_t keys[kCount] = {};
    // One copy of the program's code serves all words, which shift into their registers.
#pragma unroll 1
    for (int at = 0; at < kCount; ++at) {
      const int query =
          kRows == Axis::kQueries ? tile.first_row + lane % 16 : tile.first_column + 32 * at + lane;
      const int word = kRows == Axis::kQueries ? tile.first_column / 32 + 2 * at + lane / 16
                                               : tile.first_row / 32;
#pragma unroll
      for (int i = 1; i < kCount; ++i) keys[i - 1] = keys[i];
      keys[kCount - 1] =
          query < tile.sequence.q_len ? program.bits(tile.sequence, tile.head, query, word) : 0;
    }
    return dealt(tile, keys);
  }

  /// Hands the lanes' words of keys to the threads that hold their scores.
  template <Axis kRows>
  ATTNKIT_DEVICE static Visibility dealt(const ScoreTile<kRows>& tile,
                                         const std::uint32_t (&keys)[kLaneWords<kRows>]) {
    Visibility visible;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      constexpr bool kByQuery = kRows == Axis::kQueries;
      const std::uint32_t rows =
          kByQuery ? keys[word / 2] : transpose_bits(keys[kByQuery ? 0 : word]);
      const int first_lane = kByQuery ? word % 2 * 16 : tile.first_row % 32;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int lane = first_lane + thread_row() + 8 * half;
        visible.words[half][word] = __shfl_sync(kAllLanes, rows, lane) >> thread_column();
      }
    }
    return visible;
  }
};

/// For a tile that starts at a multiple of `kColumns`.
template <int kColumns, Features kFeatures, Axis kRows>
ATTNKIT_DEVICE Visibility<kColumns> visibility_of(const Workload& workload,
                                                  const ScoreTile<kRows>& tile) {
  const MaskProgram& program = workload.mask.program;
  if constexpr (!has_any(kFeatures, Features::kMasked)) {
    return Visibility<kColumns>::of(program.band, tile);
  } else if (!workload.planned<kFeatures>()) {
    return Visibility<kColumns>::of(program.band, tile);
  } else if constexpr (kRows == Axis::kKeys || kColumns >= kKeysPerCell) {
    return Visibility<kColumns>::of(program, tile);
  } else {
    // A warp evaluates the program for a whole cell of keys at once.
    const int offset = tile.first_column % kKeysPerCell;
    const auto cell = Visibility<kKeysPerCell>::of(program, tile.shifted(-offset));
    const auto part = [&](int half) {
      return (offset < 32 ? cell.words[half][0] : cell.words[half][1]) >> offset % 32;
    };
    return {{{part(0)}, {part(1)}}};
  }
}

}  // namespace attnkit::gpu
