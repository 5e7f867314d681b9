// How the gradient of a bias is cut into works. Each keeps one tile of it on chip, and sums over
// the axes that the bias broadcasts along.
#pragma once

#include <array>
#include <cstdint>

#include "attnkit/error.h"
#include "core/attention/problem.h"
#include "cuda/schedule/tiling.h"

namespace attnkit::gpu {

/// One tile of the sums.
struct BiasTile {
  int sequence, head, first_query, first_key;  ///< all 0 along an axis that is summed
  int part;
};

template <int kQueryCount>
struct BiasSums {
  static constexpr int kQueries = kQueryCount, kKeys = 64;

  /// Of the call. Its (sequence, head) pairs that share a bias are dealt to so many parts.
  int sequences = 0, heads = 0, parts = 1;
  bool over_sequences = false, over_heads = false, over_queries = false, over_keys = false;
  /// Of the sums. Queries or keys that are summed leave the extent of one tile.
  int rows = 0, columns = 0;

  static BiasSums of(const AttentionProblem& problem, const TensorView& d_bias, int blocks) {
    const auto extent = [&](int axis) { return static_cast<int>(d_bias.shape[axis]); };
    BiasSums sums{problem.sequences(), problem.heads(), 1, extent(0) == 1, extent(1) == 1,
                  extent(2) == 1,      extent(3) == 1};
    sums.rows = sums.over_queries ? min_of(problem.q_len(), kQueries) : extent(2);
    sums.columns = sums.over_keys ? min_of(problem.k_len(), kKeys) : extent(3);
    sums.parts = static_cast<int>(
        clamp_to<std::int64_t>(blocks / max_of<std::int64_t>(sums.tiles(), 1), 1, sums.pairs()));
    if (sums.tiles() > kMaxLength) throw Unsupported("the bias has more than 2^29 tiles");
    return sums;
  }

  /// The parts of one sequence are neighbours.
  [[nodiscard]] std::array<std::int64_t, 4> shape() const {
    return {std::int64_t{own_sequences()} * parts, own_heads(), rows, columns};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t tiles() const {
    return std::int64_t{own_sequences()} * own_heads() * parts * ceil_div(rows, kQueries) *
           ceil_div(columns, kKeys);
  }

  /// Neighbours read the same queries or keys.
  [[nodiscard]] ATTNKIT_HOST_DEVICE BiasTile tile(int number) const {
    const auto next = [&](int count) {
      const int digit = number % count;
      return number /= count, digit;
    };
    const int key = next(ceil_div(columns, kKeys)), query = next(ceil_div(rows, kQueries));
    const int head = next(own_heads()), part = next(parts);
    return {number, head, query * kQueries, key * kKeys, part};
  }

  /// Calls `visit(sequence, head, first_query, first_key, partial)` for each of a tile's terms.
  template <class Visit>
  ATTNKIT_HOST_DEVICE void for_each_term(const BiasTile& tile, const SequenceTable& table,
                                         const Band& band, Visit visit) const {
    const int summed_heads = over_heads ? heads : 1;
    const int share = pairs() / parts, rest = pairs() % parts;
    const int first = tile.part * share + min_of(tile.part, rest);
    for (int pair = first; pair < first + share + (tile.part < rest ? 1 : 0); ++pair) {
      const Sequence sequence = table[tile.sequence + pair / summed_heads];
      const int head = tile.head + pair % summed_heads;
      const int end = min_of(over_queries ? kMaxLength : tile.first_query + 1, sequence.q_len);
      for (int query = tile.first_query; query < end; query += kQueries) {
        BandWalk<Axis::kQueries, kQueries, kKeys>(band, sequence, query)
            .within({tile.first_key, over_keys ? kMaxLength : tile.first_key + kKeys})
            .for_each([&](int key, bool partial) { visit(sequence, head, query, key, partial); });
      }
    }
  }

 private:
  [[nodiscard]] ATTNKIT_HOST_DEVICE int own_sequences() const {
    return over_sequences ? 1 : sequences;
  }
  [[nodiscard]] ATTNKIT_HOST_DEVICE int own_heads() const { return over_heads ? 1 : heads; }
  [[nodiscard]] ATTNKIT_HOST_DEVICE int pairs() const {
    return (over_sequences ? sequences : 1) * (over_heads ? heads : 1);
  }
};

}  // namespace attnkit::gpu
