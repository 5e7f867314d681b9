// The work of a kernel that gathers. The heads of one token that see the same keys have one list of
// them. A work is some of those heads and, where lists are too few for the GPU, a part of the list.
#pragma once

#include "core/cache/problem.h"
#include "core/mask/program.h"
#include "cuda/runtime/divisor.h"
#include "cuda/runtime/rows.h"

namespace attnkit::gpu {

/// A list is walked in steps of so many keys.
inline constexpr int kKeysPerStep = 64;

struct ListWork {
  Sequence sequence;
  int token = 0;  ///< within the sequence; negative if it belongs to none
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
  Divisor tokens, per_token;
  int heads_per_list = 1;
  Divisor group;
  Range range;  ///< the lists of this launch
  Divisor works_per_part, parts;
  int rows_per_work = 1;

  CacheIndex cache;             ///< it has no lengths unless the keys are a cache's
  const int* faulty = nullptr;  ///< for each sequence, if they were checked beforehand
  /// A key's slot counts the rows of all pages, or else those of its batch entry.
  Divisor slots_per_page = 2 * kMaxLength;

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
    const int line = list / tokens, token = list % tokens;
    ListWork work{
        .sequence = sequences[sequences.packed != nullptr ? owner_of(token) : line / per_token],
        .list = list,
        .head = line % per_token * heads_per_list,
        .rows = heads_per_list};
    work.kv_head = work.head / group;
    work.token = token - work.sequence.q_begin;
    if (work.token >= work.sequence.q_len) work.token = -1;
    if (cache.lengths.data != nullptr) {
      const CacheIndex::Entry entry = cache.entry(work.sequence);
      work.sequence = entry.sequence;
      work.faulty = !entry.well_formed || (faulty != nullptr && faulty[work.sequence.index] != 0);
      if (work.faulty) work.sequence.k_len = 0;
    }
    return work;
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
  /// The last packed sequence that starts at or before `token`, or else the first.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int owner_of(int token) const {
    int index = 0;
    for (int end = sequences.count; end - index > 1;) {
      const int middle = (index + end) / 2;
      (sequences.packed[middle].q_begin <= token ? index : end) = middle;
    }
    return index;
  }
};

}  // namespace attnkit::gpu
