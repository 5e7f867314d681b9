// Sequences are cut into pieces, which run side by side once the state at each cut is known.
// Nothing here depends on the rule that updates the state.
#pragma once

#include <cstdint>

#include "attnkit/tensor.h"
#include "cuda/schedule/tiling.h"

namespace attnkit::gpu::linear {

/// A piece is a whole number of chunks.
inline constexpr int kChunkTokens = 64;

/// One head of a run of tokens. An empty sequence has one piece, which passes its state on.
struct Piece {
  Sequence sequence;
  int head = 0;
  Range tokens;
  bool exists = true;

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool comes_first(bool reverse) const {
    return reverse ? tokens.end == sequence.q_len : tokens.begin == 0;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool comes_last(bool reverse) const {
    return comes_first(!reverse);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int chunks() const {
    return ceil_div(tokens.size(), kChunkTokens);
  }

  /// Some of the chunks, counted in the order of the scan.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Piece part(Range ranks, bool reverse) const {
    if (reverse) ranks = {chunks() - ranks.end, chunks() - ranks.begin};
    const auto token = [&](int chunk) {
      return min_of(tokens.begin + chunk * kChunkTokens, tokens.end);
    };
    return {sequence, head, {token(ranks.begin), token(ranks.end)}, exists};
  }
};

/// Numbers the cuts inside all sequences without a prefix sum. Short sequences use no number.
struct Cuts {
  int spacing = kChunkTokens;
  int per_sequence = 0;  ///< 0 when packed: cuts then go by their place among all tokens
  int count = 0;

  static Cuts of(const SequenceTable& sequences, int spacing) {
    const int each = (max_of(sequences.extent.q_len, 1) - 1) / spacing;
    if (sequences.packed != nullptr) return {spacing, 0, each};
    return {spacing, each, each * sequences.count};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int before(const Sequence& sequence, int token) const {
    return sequence.index * per_sequence + (sequence.q_begin + token) / spacing - 1;
  }
};

struct Pieces {
  SequenceTable sequences;
  Cuts cuts;
  int heads = 0;

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t count() const {
    return (std::int64_t{cuts.count} + sequences.count) * heads;
  }

  /// The pieces after a cut come first, and heads are neighbours, as they are in memory.
  ATTNKIT_HOST_DEVICE Piece operator[](int number) const {
    const int cut = number / heads, head = number % heads;
    if (cut >= cuts.count) return starting_at(sequences[cut - cuts.count], head, 0);
    const Sequence sequence = holder_of(cut);
    const int first = (cut - cuts.before(sequence, 0)) * cuts.spacing;
    Piece piece = starting_at(sequence, head, first);
    piece.exists = first > 0 && first < sequence.q_len;
    return piece;
  }

  /// The piece that a scan leaves by a cut, for a `number` below `cuts.count * heads`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Piece leading_to_cut(int number, bool reverse) const {
    const Piece after = (*this)[number];
    if (reverse || !after.exists) return after;
    return starting_at(after.sequence, after.head, after.tokens.begin - cuts.spacing);
  }

 private:
  [[nodiscard]] ATTNKIT_HOST_DEVICE Piece starting_at(const Sequence& sequence, int head,
                                                      int first) const {
    return {sequence, head, {first, first + min_of(cuts.spacing, sequence.q_len - first)}};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Sequence holder_of(int cut) const {
    if (sequences.packed == nullptr) return sequences.unpacked(cut / cuts.per_sequence);
    int index = 0;
    for (int end = sequences.count; end - index > 1;) {
      const int middle = (index + end) / 2;
      (cuts.before(sequences[middle], 0) < cut ? index : end) = middle;
    }
    return sequences[index];
  }
};

/// The length of the pieces that keep `blocks` busy, when a head takes `blocks_per_head` of them
/// and the transition matrix of a piece `transition_blocks` more. Left whole, so many `scans` would
/// run side by side.
inline int piece_length(const SequenceTable& sequences, int heads, int blocks, int blocks_per_head,
                        int transition_blocks, int scans = 1) {
  constexpr int kShortestPiece = 4 * kChunkTokens;
  const int tokens = sequences.extent.q_len;
  // Any packed sequence may hold nearly all of the tokens.
  const std::int64_t lines =
      std::int64_t{heads} * (sequences.packed != nullptr ? 1 : sequences.count);
  // Some waves of summaries, then one of scans. The last piece needs no summary, and the first no
  // transition.
  const std::int64_t each = blocks / lines;
  const auto pieces_with = [&](int waves) {
    return min_of(each / blocks_per_head,
                  (waves * each + blocks_per_head + std::int64_t{2} * transition_blocks) /
                      (blocks_per_head + transition_blocks));
  };
  // A second wave may pay where pieces are too long for the carry between them to count.
  constexpr int kLongPiece = 4096;
  const std::int64_t few = pieces_with(1), many = pieces_with(2);
  const std::int64_t pieces = 3 * few < 2 * many && many * kLongPiece <= tokens ? many : few;
  // A scan that is bound by memory runs at twice its share of it when few others run.
  const int fewest = 2 * scans + (transition_blocks > 0 ? 1 : 2);
  const int length = pieces < fewest ? tokens : ceil_div(tokens, pieces);
  return round_up(max_of(length, kShortestPiece), kChunkTokens);
}

}  // namespace attnkit::gpu::linear
