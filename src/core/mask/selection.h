// Masks with selections. A row's visible keys fall into parts that do not overlap: its regular
// keys, which it would see if every selection were empty, and what each selection adds.
#pragma once

#include "core/mask/program.h"
#include "core/mask/tables.h"

namespace attnkit {

/// What one row selects. In its table, the count comes before the ids.
struct Selection {
  const int* ids = nullptr;  ///< of blocks, ascending, each once
  int count = 0;
  int block_size = 1;

  ATTNKIT_HOST_DEVICE static Selection of(const MaskLeaf& leaf, const Sequence& sequence, int head,
                                          int row) {
    const int* entry = static_cast<const int*>(leaf.table) + sequence.index * leaf.sequence_stride +
                       head / leaf.heads_per_entry * leaf.head_stride +
                       std::int64_t{sequence.q_begin + row} * leaf.row_stride;
    return {entry + 1, *entry, leaf.keys_per_block};
  }

  /// How many blocks lie wholly before `key`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int blocks_before(int key) const {
    const int id = key / block_size;
    int first = 0;
    for (int end = count; first < end;) {
      const int middle = (first + end) / 2;
      if (ids[middle] < id) {
        first = middle + 1;
      } else {
        end = middle;
      }
    }
    return first;
  }

  /// Bit n says whether it holds key `32 * word + n`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t bits(int word) const {
    return bits_from(blocks_before(word * kKeysPerWord), word);
  }

  /// The same, if the blocks before number `at` end before that word.
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t bits_from(int at, int word) const {
    const int first = word * kKeysPerWord;
    std::uint32_t keys = 0;
    ATTNKIT_DO_NOT_UNROLL
    for (; at < count; ++at) {
      const int begin = ids[at] * block_size;
      if (begin >= first + kKeysPerWord) break;
      keys |= bits_of({begin, begin + block_size}, first);
    }
    return keys;
  }
};

/// One query row under a program that may hold selections, which `MaskProgram` itself cannot read.
struct MaskedRow {
  const MaskProgram& mask;
  const Sequence& sequence;
  int head, row;

  [[nodiscard]] ATTNKIT_HOST_DEVICE Range band() const { return mask.band.keys_of(sequence, row); }

  /// For a leaf that is a selection.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Selection selection(int leaf) const {
    return Selection::of(mask.leaves[leaf], sequence, head, row);
  }

  /// Bit n says whether the row sees key `32 * word + n`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t bits(int word) const {
    return mask.evaluate(bits_of(band(), word * kKeysPerWord), [&](const MaskLeaf& leaf) {
      return leaf.is_selection() ? Selection::of(leaf, sequence, head, row).bits(word)
                                 : leaf.bits(sequence, head, row, word);
    });
  }

  /// The same for the regular keys.
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t regular_bits(int word) const {
    return mask.evaluate(bits_of(band(), word * kKeysPerWord), [&](const MaskLeaf& leaf) {
      return leaf.is_selection() ? 0U : leaf.bits(sequence, head, row, word);
    });
  }

  /// No key from `key` up to the result is regular. It is kMaxLength if no more are.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int next_regular(int key) const {
    using Bound = MaskProgram::Bound;
    const Bound next = mask.evaluate(Bound{key}, [&](const MaskLeaf& leaf) {
      return Bound{leaf.is_selection() ? kMaxLength : leaf.next_visible(sequence, head, row, key)};
    });
    return band().first_from(next.key);
  }

  /// Whether a `key` that this leaf selects is in the leaf's part: visible, but neither regular nor
  /// held by an earlier selection.
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool adds(int selecting_leaf, int key) const {
    if (!band().contains(key)) return false;
    if (mask.step_count == 1) return true;
    // One pass evaluates the mask both with its selections and without.
    constexpr unsigned kVisible = 1, kRegular = 2;
    const MaskLeaf* own = &mask.leaves[selecting_leaf];
    const int word = key / kKeysPerWord, bit = key % kKeysPerWord;
    bool held_earlier = false;
    const unsigned found = mask.evaluate(kVisible | kRegular, [&](const MaskLeaf& leaf) {
      if (&leaf == own) return kVisible;
      if (!leaf.is_selection()) {
        return (leaf.bits(sequence, head, row, word) >> bit & 1) * (kVisible | kRegular);
      }
      const unsigned holds = Selection::of(leaf, sequence, head, row).bits(word) >> bit & 1;
      held_earlier |= holds != 0 && &leaf < own;
      return holds * kVisible;
    });
    return found == kVisible && !held_earlier;
  }
};

/// Fills a selection's table, which is [sequences, heads, rows, 1 + size], a row at a time.
struct SelectionJob {
  int leaf = 0;
  int* table = nullptr;
  std::int64_t table_rows = 0;
  int heads = 1, rows = 1;
  MaskArray indices;
  int size = 0;    ///< of a row of `indices`
  int blocks = 0;  ///< ids from this one on select nothing

  [[nodiscard]] ATTNKIT_HOST_DEVICE int capacity() const { return min_of(size, blocks); }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int* entry(std::int64_t table_row) const {
    return table + table_row * (1 + capacity());
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t offset_of(std::int64_t table_row) const {
    const std::int64_t slice = table_row / rows;
    return slice / heads * indices.sequence_stride + slice % heads * indices.head_stride +
           table_row % rows * indices.row_stride;
  }

  /// Number `at` of the row at `offset`, or kMaxLength if it selects nothing.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int id(std::int64_t offset, int at) const {
    const std::int64_t id =
        read_index(indices.data, indices.dtype, offset + at * indices.column_stride);
    return id >= 0 && id < blocks ? static_cast<int>(id) : kMaxLength;
  }
};

/// Writes a selection as a table of bits, [sequences, heads, rows, words], for kernels that take
/// tiles. Sequences are not packed.
struct SelectionBits {
  MaskLeaf selection;
  std::uint32_t* words = nullptr;
  std::int64_t entries = 0;
  int heads = 1, rows = 1, row_words = 0;
  int head_shift = 0;

  ATTNKIT_HOST_DEVICE void fill(std::int64_t entry) const {
    const std::int64_t table_row = entry / row_words, slice = table_row / rows;
    words[entry] = Selection::of(selection, {static_cast<int>(slice / heads)},
                                 static_cast<int>(slice % heads) << head_shift,
                                 static_cast<int>(table_row % rows))
                       .bits(static_cast<int>(entry % row_words));
  }
};

}  // namespace attnkit
