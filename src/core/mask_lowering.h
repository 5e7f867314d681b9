// Turns a mask expression into a MaskProgram and the jobs that fill its tables.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/elements.h"
#include "core/mask_program.h"
#include "core/problem.h"
#include "core/sequences.h"

namespace attnkit {

/// One of the caller's mask arrays, as [sequences, heads, rows, columns].
struct MaskArray {
  const void* data = nullptr;
  DType dtype = DType::kInt32;
  std::int64_t sequence_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;
};

/// Fills one leaf's table, which is [sequences, heads, rows, row_entries]. Entries do not depend
/// on each other, and no value in the caller's arrays leads out of bounds.
struct TableJob {
  MaskLeaf::Kind kind = MaskLeaf::Kind::kRanges;
  std::int64_t entries = 0;
  void* table = nullptr;
  int heads = 1, rows = 1, row_entries = 1;
  MaskArray start, values;  ///< `start.data` is null where ranges begin at 0
  int keys = 0;             ///< kBits: how many keys a row covers
  int block_size = 1;       ///< kBits
  Sequences sequences;      ///< kDocuments

  ATTNKIT_HOST_DEVICE void fill(std::int64_t entry) const {
    const std::int64_t table_row = entry / row_entries, slice = table_row / rows;
    const auto row = static_cast<int>(table_row % rows);
    const auto offset_in = [&](const MaskArray& array, int at) {
      return slice / heads * array.sequence_stride + slice % heads * array.head_stride +
             at * array.row_stride;
    };
    const auto key_in = [&](const MaskArray& array) {
      return clamp_index(read_index(array.data, array.dtype, offset_in(array, row)), kMaxLength);
    };
    if (kind == MaskLeaf::Kind::kBits) {
      const auto* flags = static_cast<const std::uint8_t*>(values.data) + offset_in(values, row);
      const int first_key = static_cast<int>(entry % row_entries) * kKeysPerWord;
      static_cast<std::uint32_t*>(table)[entry] = word_of(flags, first_key);
    } else if (kind == MaskLeaf::Kind::kDocuments) {
      static_cast<Range*>(table)[entry] = document_of(offset_in(values, 0), row);
    } else {
      static_cast<Range*>(table)[entry] = {start.data != nullptr ? key_in(start) : 0,
                                           key_in(values)};
    }
  }

 private:
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t word_of(const std::uint8_t* flags,
                                                          int first_key) const {
    const int end = min_of(first_key + kKeysPerWord, keys);
    std::uint32_t word = 0;
    int key = first_key;
    if (block_size == 1 && values.column_stride == 1) {
      for (; key + 8 <= end; key += 8) word |= eight_flags(flags + key) << (key - first_key);
    }
    for (int column = key / block_size; key < end; ++column) {
      const int next = min_of((column + 1) * block_size, end);
      if (flags[column * values.column_stride] != 0) word |= bits_of({key, next}, first_key);
      key = next;
    }
    return word;
  }

  /// Bit n says whether byte n is non-zero.
  ATTNKIT_HOST_DEVICE static std::uint32_t eight_flags(const std::uint8_t* flags) {
    constexpr std::uint64_t kLowBits = 0x7F7F7F7F7F7F7F7F;
    std::uint64_t bytes = 0;
    memcpy(&bytes, flags, sizeof(bytes));
    const std::uint64_t top_bits = (((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits;
    return static_cast<std::uint32_t>(top_bits * 0x0002040810204081 >> 56);
  }

  /// The search stays inside the token's sequence, since packed sequences may reuse each id.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Range document_of(std::int64_t ids, int token) const {
    Range within{0, rows};
    if (sequences.packed() && sequences.count > 0) {
      const int index = sequences.k_offsets.sequence_of(token, sequences.count);
      within = sequences.k_offsets.tokens_of(index, rows, kMaxLength);
    }
    if (!within.contains(token)) return {};
    return {end_of_run(ids, token, within.begin - 1), end_of_run(ids, token, within.end) + 1};
  }

  /// The farthest token towards `outside` that has the id of `inside`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int end_of_run(std::int64_t ids, int inside,
                                                   int outside) const {
    const auto id_of = [&](int token) {
      return read_index(values.data, values.dtype, ids + token * values.row_stride);
    };
    const std::int64_t id = id_of(inside);
    while (outside - inside > 1 || inside - outside > 1) {
      const int middle = (inside + outside) / 2;
      (id_of(middle) == id ? inside : outside) = middle;
    }
    return inside;
  }
};

struct LoweredMask {
  /// Includes the problem's band. Usable once every job has run.
  MaskProgram program;
  std::vector<TableJob> jobs;
  /// The tables' size, a multiple of 64.
  std::size_t bytes = 0;
  /// Whether two sequences, or two heads, may see different keys. Packed sequences always may.
  bool varies_by_sequence = false, varies_by_head = false;
};

/// How many keys the columns of a described kBlocks node reach.
int keys_covered(const Mask::Node& blocks);

/// Places the tables from `tables` on, which may be null to learn their size. Touches no array,
/// so it serves any device.
LoweredMask lower_mask(const AttentionProblem& problem, void* tables);

}  // namespace attnkit
