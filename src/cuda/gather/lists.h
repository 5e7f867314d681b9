// The work of a kernel that gathers. The heads of one token that see the same keys have one list of
// them. Where those heads are few, neighbouring tokens share a list, the union of their selections.
// A work is some of a list's heads and, where lists are too few for the GPU, a part of its keys.
#pragma once

#include "core/cache/problem.h"
#include "core/mask/lowering.h"
#include "cuda/runtime/divisor.h"
#include "cuda/runtime/rows.h"

namespace attnkit::gpu {

inline constexpr int kMostTokensPerList = 8;

/// A union is a count and then, for each of its blocks, the id above a bit for each token that
/// selects it. The ids ascend only roughly.
struct Unions {
  static constexpr int kMostBlocks = 1 << (31 - kMostTokensPerList);

  int* table = nullptr;
  int capacity = 0;
  Divisor sharers;  ///< so many neighbouring lines have the same unions
};

struct ListWork {
  Sequence sequence;
  int token = 0;  ///< the first, within the sequence; negative if it belongs to none
  int tokens = 1;
  int kv_head = 0;
  int list = 0, part = 0;
  int first_row = 0;  ///< among the list's heads
  int head = 0, rows = 0;
  bool faulty = false;
};

/// Lists are numbered by [batch, head, token], so that neighbours read the same array.
struct Lists {
  SequenceTable sequences;
  MaskProgram mask;
  std::array<Divisor, Mask::kMaxLeaves> block_sizes;  ///< of its selections, again
  bool has_regular_keys = false;
  Divisor per_line, per_token;  ///< a line is the lists of one batch entry and set of heads
  int heads_per_list = 1;
  int token_shift = 0;  ///< a list has 2 to this power of tokens
  Unions unions;        ///< if that is more than one
  Divisor group;
  Range range;  ///< the lists of this launch
  Divisor works_per_part, parts;
  int rows_per_work = 1;

  CacheIndex cache;             ///< it has no lengths unless the keys are a cache's
  const int* faulty = nullptr;  ///< for each sequence, if they were checked beforehand
  /// A key's slot counts the rows of all pages, or else those of its batch entry.
  Divisor slots_per_page = 2 * kMaxLength;

  [[nodiscard]] ATTNKIT_HOST_DEVICE int tokens_per_list() const { return 1 << token_shift; }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int works() const {
    return range.size() * parts * works_per_part;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE ListWork work(int number) const {
    const int of_parts = number / works_per_part;
    ListWork work = of_list(range.begin + of_parts / parts);
    work.part = of_parts % parts;
    work.first_row = number % works_per_part * rows_per_work;
    work.head += work.first_row;
    work.rows = min_of(heads_per_list - work.first_row, rows_per_work);
    return work;
  }

  /// The whole list as one work.
  [[nodiscard]] ATTNKIT_HOST_DEVICE ListWork of_list(int list) const {
    const int line = list / per_line, in_line = list % per_line;
    ListWork work{
        .sequence = sequences[sequences.packed != nullptr ? owner_of(in_line) : line / per_token],
        .list = list,
        .head = line % per_token * heads_per_list,
        .rows = heads_per_list};
    work.kv_head = work.head / group;
    work.token = (in_line - first_list_of(work.sequence)) * tokens_per_list();
    work.tokens = min_of(work.sequence.q_len - work.token, tokens_per_list());
    if (work.tokens <= 0) work.token = -1;
    if (cache.lengths.data != nullptr) {
      const CacheIndex::Entry entry = cache.entry(work.sequence);
      work.sequence = entry.sequence;
      work.faulty = !entry.well_formed || (faulty != nullptr && faulty[work.sequence.index] != 0);
      if (work.faulty) work.sequence.k_len = 0;
    }
    return work;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int* union_of(int list) const {
    const std::int64_t number = list / per_line / unions.sharers * per_line + list % per_line;
    return unions.table + number * (1 + unions.capacity);
  }

  /// Negative if the block table names no page for the key.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int slot_of(const Sequence& sequence, int key) const {
    if (cache.table.data == nullptr) return sequence.k_begin + key;
    return cache.page(sequence.index, key / slots_per_page) * slots_per_page + key % slots_per_page;
  }

  /// In elements of the keys or the values.
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t offset_of(const Rows& array, const ListWork& work,
                                                           int slot) const {
    const int page = cache.table.data == nullptr ? work.sequence.index : slot / slots_per_page;
    return page * array.batch_stride + slot % slots_per_page * array.row_stride +
           work.kv_head * array.head_stride;
  }

 private:
  /// Within its line. Each packed sequence may end in a list that lacks some tokens.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int first_list_of(const Sequence& sequence) const {
    const bool rounds = token_shift > 0 && sequences.packed != nullptr;
    return (sequence.q_begin >> token_shift) + (rounds ? sequence.index : 0);
  }

  /// The last packed sequence that starts at or before a list of the line, or else the first.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int owner_of(int list) const {
    int index = 0;
    for (int end = sequences.count; end - index > 1;) {
      const int middle = (index + end) / 2;
      (first_list_of(sequences.packed[middle]) <= list ? index : end) = middle;
    }
    return index;
  }
};

}  // namespace attnkit::gpu
