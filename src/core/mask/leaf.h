// One constructor of a mask as kernels read it: a band, or a table of key ranges or of bits.
#pragma once

#include <cstdint>

#include "core/mask/coverage.h"
#include "core/mask/documents.h"

namespace attnkit {

/// A row sees no key outside `keys` and, unless there are gaps, every key inside.
struct Reach {
  Range keys;
  bool has_gaps = false;
};

struct MaskLeaf {
  enum class Kind : std::uint8_t {
    kBand,
    kTopLeftBand,
    kRanges,     ///< a Range for each query token, within [0, kMaxLength]
    kPrefix,     ///< a Range for each sequence; a row also sees the keys up to its own position
    kDocuments,  ///< a Document for each key token
    kSelected,   ///< read only through selection.h; its ids name blocks of keys
    kBlocks,     ///< as kBits, with a bit for each block of keys
    kBits,       ///< `row_words` words for every `rows_per_entry` rows of a sequence
    kTree        ///< as kBits, from the first query's position on; all earlier keys are visible
  };

  Kind kind = Kind::kBand;
  std::uint8_t head_shift = 0;  ///< 2 to this power of neighbouring heads share a row of bits
  int heads_per_entry = 1;      ///< kSelected
  Band band;
  int rows_per_entry = 1, keys_per_block = 1;
  int row_stride = 0;  ///< Strides count table entries and are 0 along broadcast axes.
  int row_words = 0;
  std::int64_t sequence_stride = 0, head_stride = 0;
  const void* table = nullptr;

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool is_selection() const { return kind == Kind::kSelected; }
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool has_bit_rows() const { return kind >= Kind::kBlocks; }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Reach reach(const Sequence& sequence, int head, int row) const {
    if (kind == Kind::kBand) return {band.keys_of(sequence, row)};
    if (kind == Kind::kTopLeftBand) return {band.keys_of(sequence, row - sequence.position(0))};
    if (has_bit_rows()) return {{0, sequence.k_len}, true};
    const Range* ranges = slice<Range>(sequence, head);
    const int position = sequence.position(row);
    if (kind == Kind::kRanges) return {ranges[(sequence.q_begin + row) * row_stride]};
    if (kind == Kind::kPrefix) return {{0, max_of(ranges->end, position + 1)}};
    if (position < 0) return {};
    const Document own = document_of(sequence, position);
    return {{max_of(own.tokens.begin - sequence.k_begin, 0),
             min_of(own.tokens.end - sequence.k_begin, sequence.k_len)},
            own.has_gaps};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t bits(const Sequence& sequence, int head, int row,
                                                       int word) const {
    const int first = word * kKeysPerWord;
    if (kind >= Kind::kBits) return stored_bits(sequence, head, row, first);
    const Reach seen = reach(sequence, head, row);
    std::uint32_t keys = bits_of(seen.keys, first);
    for_each_run(sequence, head, row, seen, {first, first + kKeysPerWord},
                 [&](Range run, bool visible) { keys &= visible ? ~0U : ~bits_of(run, first); });
    return keys;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Coverage coverage(const Sequence& sequence, int head, int row,
                                                      int first_cell) const {
    if (kind == Kind::kTree) return {~0U, coverage_of({0, sequence.position(0)}, first_cell).all};
    if (kind == Kind::kBits) return stored_coverage(bit_row(sequence, head, row), first_cell);
    const Reach seen = reach(sequence, head, row);
    Coverage cells = coverage_of(seen.keys, first_cell);
    if (seen.has_gaps) cells.any = 0;
    const int first = first_cell * kKeysPerCell;
    for_each_run(sequence, head, row, seen, {first, first + kKeysPerCoverage},
                 [&](Range run, bool visible) {
                   const std::uint32_t touched = coverage_of(run, first_cell).any;
                   cells = visible ? Coverage{cells.any | touched, cells.all}
                                   : Coverage{cells.any, cells.all & ~touched};
                 });
    return cells;
  }

  /// The row sees nothing from `key` up to the result, which is at most kMaxLength.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int next_visible(const Sequence& sequence, int head, int row,
                                                     int key) const {
    if (kind != Kind::kBlocks) return reach(sequence, head, row).keys.first_from(key);
    // A few words, or else a union would search the same ones again at each step of its other side.
    constexpr int kMostWords = 8;
    const std::uint32_t* words = bit_row(sequence, head, row);
    int word = key / keys_per_block / kKeysPerWord;
    for (const int end = min_of(word + kMostWords, row_words); word < end && words[word] == 0;) {
      ++word;
    }
    return word < row_words ? max_of(key, word * kKeysPerWord * keys_per_block) : kMaxLength;
  }

 private:
  template <class Entry>
  [[nodiscard]] ATTNKIT_HOST_DEVICE const Entry* slice(const Sequence& sequence, int head) const {
    return static_cast<const Entry*>(table) + sequence.index * sequence_stride + head * head_stride;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE const std::uint32_t* bit_row(const Sequence& sequence, int head,
                                                                 int row) const {
    return slice<std::uint32_t>(sequence, head >> head_shift) +
           std::int64_t{row / rows_per_entry} * row_stride;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE const Document& document_of(const Sequence& sequence,
                                                                int key) const {
    return slice<Document>(sequence, 0)[(sequence.k_begin + key) * row_stride];
  }

  /// Where `seen` has gaps, cuts its keys `within` into runs, and calls `visit(run, visible)`.
  template <class Visit>
  ATTNKIT_HOST_DEVICE void for_each_run(const Sequence& sequence, int head, int row, Reach seen,
                                        Range within, Visit visit) const {
    if (!seen.has_gaps) return;
    const int end = min_of(seen.keys.end, within.end);
    int key = max_of(seen.keys.begin, within.begin);
    if (kind == Kind::kDocuments) {
      for (int next = 0; key < end; key = next) {
        const Document& other = document_of(sequence, key);
        next = max_of(other.run_end - sequence.k_begin, key + 1);
        visit(Range{key, next}, other.tokens.begin == sequence.k_begin + seen.keys.begin);
      }
      return;
    }
    const std::uint32_t* words = bit_row(sequence, head, row);
    ATTNKIT_DO_NOT_UNROLL
    for (int block = key / keys_per_block; key < end; key = ++block * keys_per_block) {
      const int word = block / kKeysPerWord;
      visit(Range{key, (block + 1) * keys_per_block},
            word < row_words && (words[word] >> block % kKeysPerWord & 1) != 0);
    }
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t stored_bits(const Sequence& sequence, int head,
                                                              int row, int first) const {
    const std::uint32_t* words = bit_row(sequence, head, row);
    const auto word_at = [&](int at) { return at < 0 ? ~0U : at < row_words ? words[at] : 0U; };
    if (kind == Kind::kTree) first -= sequence.position(0);
    // These round down, also when `first` is negative.
    const int at = first >> 5, shift = first & 31;
    const std::uint32_t low = word_at(at);
    return shift == 0 ? low : low >> shift | word_at(at + 1) << (kKeysPerWord - shift);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Coverage stored_coverage(const std::uint32_t* words,
                                                             int first_cell) const {
    static_assert(kKeysPerCell == 2 * kKeysPerWord);
    Coverage cells;
    for (int cell = 0, word = 2 * first_cell; cell < 32 && word < row_words; ++cell, word += 2) {
      const std::uint32_t next = word + 1 < row_words ? words[word + 1] : 0;
      cells.any |= static_cast<std::uint32_t>((words[word] | next) != 0) << cell;
      cells.all |= static_cast<std::uint32_t>((words[word] & next) == ~0U) << cell;
    }
    return cells;
  }
};

}  // namespace attnkit
