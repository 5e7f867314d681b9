// How the indexer cuts its work, with no knowledge on the host of packed lengths.
//
// The tokens of all sequences are taken end to end, in passes. In a pass one kernel writes a row of
// ranks for each token, and another selects from each row. A block of the first takes a tile of
// tokens, and one strip of the keys of each sequence that has tokens in that tile.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/sequences.h"
#include "core/top_keys/problem.h"

namespace attnkit::gpu {

inline constexpr int kRankedKeys = 64;

/// How a kernel that writes ranks wants its work.
struct RankTiling {
  int tokens = 1;
  int shortest_strip = 1;  ///< in tiles of keys; a shorter one would not repay loading the queries
};

/// Neighbouring tokens of one sequence, and the tiles of keys that one block ranks for them.
struct RankSegment {
  Sequence sequence;
  int first_row = 0;  ///< in the sequence
  Range tokens;       ///< in the pass
  Range key_tiles;

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool exists() const { return key_tiles.size() > 0; }
};

struct TopKeysPass {
  Sequences sequences;
  Band band;
  int count = 0;
  int first_token = 0, tokens = 0;
  RankTiling tiling;
  int strips = 1;
  std::uint32_t* ranks = nullptr;  ///< [tokens, pitch]
  std::int64_t pitch = 0;          ///< whole tiles of keys

  struct Place {
    int batch, token;
  };

  /// Where the pass's token `at` is in the arrays.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Place place_of(int at) const {
    return {(first_token + at) / sequences.q_tokens, (first_token + at) % sequences.q_tokens};
  }

  /// How many keys it sees. If they are no more than `count`, it takes them all and has no ranks.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int keys_of(int at) const {
    const Sequence sequence = sequence_of(at);
    return band.keys_of(sequence, place_of(at).token - sequence.q_begin).size();
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int tiles() const { return ceil_div(tokens, tiling.tokens); }

  /// Neighbouring blocks read the same keys, and later tokens, which see more, go first.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Range tokens_of(int block) const {
    const int first = (tiles() - 1 - block % tiles()) * tiling.tokens;
    return {first, min_of(first + tiling.tokens, tokens)};
  }

  /// The block's first segment from token `at` on.
  [[nodiscard]] ATTNKIT_HOST_DEVICE RankSegment segment_from(int block, int at) const {
    const int end = tokens_of(block).end, strip = block / tiles();
    while (at < end) {
      const Sequence sequence = sequence_of(at);
      const int row = place_of(at).token - sequence.q_begin;
      const int rows = clamp_to(sequence.q_len - row, 1, end - at);
      const int keys = band.keys_of(sequence, row + rows - 1).size();
      const int key_tiles = keys > count ? ceil_div(keys, kRankedKeys) : 0;
      const int share = max_of(ceil_div(key_tiles, strips), tiling.shortest_strip);
      const Range own{strip * share, min_of((strip + 1) * share, key_tiles)};
      if (own.size() > 0) return {sequence, row, {at, at + rows}, own};
      at += rows;
    }
    return {};
  }

 private:
  /// An empty one for a token outside all sequences, or in one whose offsets are malformed.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Sequence sequence_of(int at) const {
    const auto [batch, token] = place_of(at);
    if (!sequences.packed()) return sequences[batch];
    if (sequences.count == 0) return {};
    const Sequence found = sequences[sequences.q_offsets.sequence_of(token, sequences.count)];
    const bool holds = Range{0, found.q_len}.contains(token - found.q_begin);
    return holds && sequences.well_formed(found) ? found : Sequence{};
  }
};

/// How many tokens' ranks are kept at a time. Any packed sequence may have all the keys, so there
/// the memory grows with the queries, which keeps the count of passes linear in the lengths.
inline std::int64_t tokens_per_pass(const AttentionProblem& problem) {
  constexpr std::int64_t kRanks = 1 << 26, kRanksPerPackedQuery = 1024, kFewest = 16;
  const std::int64_t ranks =
      std::max(kRanks, problem.packing ? kRanksPerPackedQuery * problem.q_len() : 0);
  const std::int64_t fitting = ranks / round_up(std::max(problem.k_len(), 1), kRankedKeys);
  return std::max(fitting / kFewest * kFewest, kFewest);
}

/// Enough for several waves of blocks, so that the last one leaves little of the GPU idle.
inline int strips_for(const TopKeysPass& pass, int multiprocessors) {
  constexpr int kWaves = 8;
  const int most = ceil_div(pass.sequences.k_tokens, kRankedKeys * pass.tiling.shortest_strip);
  return std::max(std::min(kWaves * multiprocessors / pass.tiles(), most), 1);
}

}  // namespace attnkit::gpu
