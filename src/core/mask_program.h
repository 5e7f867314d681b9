// A mask as kernels read it: a postfix expression over bands and two kinds of table, key ranges
// and bit rows, evaluated for one query row and 32 keys (or 32 cells of keys) at a time.
#pragma once

#include <cstdint>

#include "attnkit/mask.h"
#include "core/band.h"

namespace attnkit {

inline constexpr int kKeysPerWord = 32;
/// Planners sort keys in cells of this many.
inline constexpr int kKeysPerCell = 64;

/// The lowest `count` bits, for any count.
ATTNKIT_HOST_DEVICE std::uint32_t low_bits(int count) {
#ifdef __CUDA_ARCH__
  return __funnelshift_lc(~0U, 0, max_of(count, 0));
#else
  return count >= 32 ? ~0U : (1U << max_of(count, 0)) - 1;
#endif
}

/// Bit n says whether `range` holds `first + n`.
ATTNKIT_HOST_DEVICE std::uint32_t bits_of(Range range, int first) {
  return low_bits(range.end - first) & ~low_bits(range.begin - first);
}

/// For 32 cells: which may hold a visible key, and which surely hold nothing else.
struct Coverage {
  std::uint32_t any = 0, all = 0;

  ATTNKIT_HOST_DEVICE Coverage operator&(Coverage b) const { return {any & b.any, all & b.all}; }
  ATTNKIT_HOST_DEVICE Coverage operator|(Coverage b) const { return {any | b.any, all | b.all}; }
};

/// `keys` has no negative bound unless it is empty.
ATTNKIT_HOST_DEVICE Coverage coverage_of(Range keys, int first_cell) {
  if (keys.size() == 0) return {};
  return {bits_of({keys.begin / kKeysPerCell, ceil_div(keys.end, kKeysPerCell)}, first_cell),
          bits_of({ceil_div(keys.begin, kKeysPerCell), keys.end / kKeysPerCell}, first_cell)};
}

struct MaskLeaf {
  enum class Kind : std::uint8_t {
    kBand,
    kTopLeftBand,
    kRanges,     ///< a Range for each query token, within [0, kMaxLength]
    kPrefix,     ///< a Range for each sequence; a row also sees the keys up to its own position
    kDocuments,  ///< for each key token, the Range of tokens in its document
    kBits,       ///< `row_words` words for every `rows_per_entry` rows of a sequence
    kTree        ///< as kBits, from the first query's position on; all earlier keys are visible
  };

  Kind kind = Kind::kBand;
  Band band;
  int rows_per_entry = 1;
  int row_stride = 0;  ///< Strides count table entries and are 0 along broadcast axes.
  int row_words = 0;
  std::int64_t sequence_stride = 0, head_stride = 0;
  const void* table = nullptr;

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool has_bit_rows() const { return kind >= Kind::kBits; }

  /// For the kinds without bit rows.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Range keys_of(const Sequence& sequence, int head,
                                                  int row) const {
    if (kind == Kind::kBand) return band.keys_of(sequence, row);
    if (kind == Kind::kTopLeftBand) return band.keys_of(sequence, row - sequence.position(0));
    const Range* ranges = slice<Range>(sequence, head);
    const int position = sequence.position(row);
    if (kind == Kind::kRanges) return ranges[(sequence.q_begin + row) * row_stride];
    if (kind == Kind::kPrefix) return {0, max_of(ranges->end, position + 1)};
    if (position < 0) return {};
    const Range tokens = ranges[(sequence.k_begin + position) * row_stride];
    return {max_of(tokens.begin - sequence.k_begin, 0), tokens.end - sequence.k_begin};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t bits(const Sequence& sequence, int head, int row,
                                                       int word) const {
    if (!has_bit_rows()) return bits_of(keys_of(sequence, head, row), word * kKeysPerWord);
    const std::uint32_t* words = bit_row(sequence, head, row);
    const auto word_at = [&](int at) { return at < 0 ? ~0U : at < row_words ? words[at] : 0U; };
    const int first = word * kKeysPerWord - (kind == Kind::kTree ? sequence.position(0) : 0);
    // These round down, also when `first` is negative.
    const int at = first >> 5, shift = first & 31;
    const std::uint32_t low = word_at(at);
    return shift == 0 ? low : low >> shift | word_at(at + 1) << (kKeysPerWord - shift);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Coverage coverage(const Sequence& sequence, int head, int row,
                                                      int first_cell) const {
    if (!has_bit_rows()) return coverage_of(keys_of(sequence, head, row), first_cell);
    if (kind == Kind::kTree) return {~0U, coverage_of({0, sequence.position(0)}, first_cell).all};
    static_assert(kKeysPerCell == 2 * kKeysPerWord);
    const std::uint32_t* words = bit_row(sequence, head, row);
    Coverage cells;
    for (int cell = 0, word = 2 * first_cell; cell < 32 && word < row_words; ++cell, word += 2) {
      const std::uint32_t next = word + 1 < row_words ? words[word + 1] : 0;
      cells.any |= static_cast<std::uint32_t>((words[word] | next) != 0) << cell;
      cells.all |= static_cast<std::uint32_t>((words[word] & next) == ~0U) << cell;
    }
    return cells;
  }

 private:
  template <class Entry>
  [[nodiscard]] ATTNKIT_HOST_DEVICE const Entry* slice(const Sequence& sequence, int head) const {
    return static_cast<const Entry*>(table) + sequence.index * sequence_stride + head * head_stride;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE const std::uint32_t* bit_row(const Sequence& sequence, int head,
                                                                 int row) const {
    return slice<std::uint32_t>(sequence, head) + std::int64_t{row / rows_per_entry} * row_stride;
  }
};

/// Rows must be inside their sequence. Keys past its end are never visible.
struct MaskProgram {
  enum class Step : std::uint8_t { kLeaf, kBoth, kEither };

  /// Intersects with the expression.
  Band band;
  int step_count = 0;
  /// The deeper operand of each operator comes first, so the stack stays within five values.
  Step steps[2 * Mask::kMaxLeaves - 1] = {};
  /// In the order of the kLeaf steps.
  MaskLeaf leaves[Mask::kMaxLeaves];

  /// Most masks are one range for each row, which is far quicker to read than to `evaluate`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool is_one_range() const {
    return step_count == 1 && !leaves[0].has_bit_rows();
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Range one_range(const Sequence& sequence, int head,
                                                    int row) const {
    const Range own = leaves[0].keys_of(sequence, head, row), within = band.keys_of(sequence, row);
    return {max_of(own.begin, within.begin), min_of(own.end, within.end)};
  }

  /// Bit n says whether `row` sees key `32 * word + n`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t bits(const Sequence& sequence, int head, int row,
                                                       int word) const {
    return evaluate(bits_of(band.keys_of(sequence, row), word * kKeysPerWord),
                    [&](const MaskLeaf& leaf) { return leaf.bits(sequence, head, row, word); });
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Coverage coverage(const Sequence& sequence, int head, int row,
                                                      int first_cell) const {
    return evaluate(
        coverage_of(band.keys_of(sequence, row), first_cell),
        [&](const MaskLeaf& leaf) { return leaf.coverage(sequence, head, row, first_cell); });
  }

  /// The expression over any `Value` with & and |, intersected with `within`.
  template <class Value, class ReadLeaf>
  ATTNKIT_HOST_DEVICE Value evaluate(Value within, ReadLeaf read_leaf) const {
    // The stack shifts instead of being indexed, which keeps it in a GPU thread's registers.
    static_assert(Mask::kMaxLeaves < 32);
    Value top = within, second{}, third{}, fourth{}, fifth{};
    const MaskLeaf* leaf = leaves;
    for (int at = 0; at < step_count; ++at) {
      if (steps[at] == Step::kLeaf) {
        fifth = fourth, fourth = third, third = second, second = top;
        top = read_leaf(*leaf++);
      } else {
        top = steps[at] == Step::kBoth ? top & second : top | second;
        second = third, third = fourth, fourth = fifth;
      }
    }
    return top & within;
  }
};

}  // namespace attnkit
