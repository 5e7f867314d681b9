// Cuts the sequences of linear attention into pieces, which run side by side once the state that
// enters each is known. Nothing here depends on the rule that updates the state.
#pragma once

#include <algorithm>
#include <vector>

#include "core/linear/problem.h"
#include "cpu/arrays.h"

namespace attnkit::cpu::linear {

inline constexpr int kBlockTokens = LinearArrays::kTokensPerBlock;
/// The work inside a chunk grows with its square, while shorter ones update the state more often.
inline constexpr int kChunkTokens = 32;
static_assert(kChunkTokens <= kTileSize && kBlockTokens % kChunkTokens == 0);

/// One head of a run of tokens, which starts at a block. An empty sequence has one piece, which
/// passes its state on.
struct Piece {
  Sequence sequence;
  int batch = 0;  ///< the sequence's place on the arrays' batch axis
  int head = 0;
  Range tokens;
  /// Numbers the pieces of the sequences that are cut, neighbours in a row; otherwise -1.
  int slot = -1;

  [[nodiscard]] bool comes_last(bool reverse) const {
    return reverse ? tokens.begin == 0 : tokens.end == sequence.q_len;
  }
  [[nodiscard]] bool comes_first(bool reverse) const { return comes_last(!reverse); }

  /// In an array [batch, seq, heads, ...].
  [[nodiscard]] Index index_of(int token) const {
    return {batch, sequence.q_begin + token, head, 0};
  }
};

/// Some of a piece's tokens, in the order in which a scan meets them.
struct Chunk {
  const Piece& piece;
  Range tokens;
  bool reverse = false;

  static Chunk at(const Piece& piece, int first, bool reverse) {
    return {piece, {first, std::min(first + kChunkTokens, piece.tokens.end)}, reverse};
  }

  [[nodiscard]] int size() const { return tokens.size(); }
  [[nodiscard]] int token(int row) const {
    return reverse ? tokens.end - 1 - row : tokens.begin + row;
  }

  [[nodiscard]] ArrayRows rows_in(const TensorView& array) const {
    const Index first = piece.index_of(token(0));
    ArrayRows rows = rows_at(array, 1, array.shape[3], [&](int /*row*/) { return first; });
    const std::int64_t step = array.strides[1] * size_of(array.dtype) * (reverse ? -1 : 1);
    for (; rows.count < size(); ++rows.count) {
      rows.starts[rows.count] = rows.starts[rows.count - 1] + step;
    }
    return rows;
  }
};

/// Which ways the scans of a call run.
enum class Directions : std::uint8_t { kForward, kBoth };

struct Pieces {
  std::vector<Piece> all;  ///< longest first
  int slots = 0;

  Pieces(const AttentionProblem& problem, int workers, Directions directions);

  [[nodiscard]] std::int64_t count() const { return std::ssize(all); }
  [[nodiscard]] int longest() const { return all.empty() ? 0 : all.front().tokens.size(); }
};

}  // namespace attnkit::cpu::linear
