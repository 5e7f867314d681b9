// Linear attention cuts sequences into pieces, which run side by side once the state that enters
// each is known. Nothing here depends on the rule that updates the state.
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
  int slot = 0, head = 0;
  Range tokens;

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool exists() const {
    return tokens.begin < max_of(sequence.q_len, 1);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool comes_last(bool reverse) const {
    return reverse ? tokens.begin == 0 : tokens.end == sequence.q_len;
  }
};

struct Pieces {
  SequenceTable sequences;
  TileSlots slots;  ///< when no sequence is cut, a slot is a sequence's index
  int heads = 0;

  static Pieces of(const SequenceTable& sequences, int heads, int length) {
    return {sequences,
            TileSlots::of(sequences.count, sequences.packed != nullptr, Axis::kQueries,
                          max_of(sequences.extent.q_len, 1), length),
            heads};
  }

  [[nodiscard]] std::int64_t count() const { return std::int64_t{slots.count} * heads; }

  [[nodiscard]] bool cuts_sequences() const { return slots.count > sequences.count; }

  /// Heads are neighbours, as they are in memory.
  ATTNKIT_HOST_DEVICE Piece operator[](int number) const {
    const auto [sequence, first] = slots.find(sequences, number / heads);
    return {sequence,
            number / heads,
            number % heads,
            {first, min_of(first + slots.tile_rows, sequence.q_len)}};
  }
};

/// The length of a piece that keeps `blocks` busy. Cutting reads k and v twice, and a block can run
/// at twice its share of the memory's speed, so cutting in fewer than four does not pay.
inline int piece_length(const SequenceTable& sequences, int heads, int blocks) {
  constexpr int kFewestPieces = 4, kShortestPiece = 4 * kChunkTokens;
  const int tokens = sequences.extent.q_len;
  // Any packed sequence may hold nearly all of the tokens.
  const std::int64_t lines =
      std::int64_t{heads} * (sequences.packed != nullptr ? 1 : sequences.count);
  const std::int64_t pieces = blocks / lines;
  const int length = pieces < kFewestPieces ? tokens + 1 : ceil_div(tokens, pieces);
  return round_up(max_of(length, kShortestPiece), kChunkTokens);
}

/// fp32 states [count, heads, dim, v_dim] with any strides. Absent ones read as zeros.
struct States {
  float* data = nullptr;
  std::int64_t stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;

  static States of(const OptionalTensor& array) {
    if (!array) return {};
    const auto& strides = array->strides;
    return {static_cast<float*>(array->data), strides[0], strides[1], strides[2], strides[3]};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE float* at(std::int64_t index, int head, int row,
                                              int column) const {
    return data + index * stride + head * head_stride + row * row_stride + column * column_stride;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE float read(int index, int head, int row, int column) const {
    return data != nullptr ? *at(index, head, row, column) : 0.0F;
  }
};

}  // namespace attnkit::gpu::linear
