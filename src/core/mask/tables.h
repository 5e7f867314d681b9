// Copies what a mask's arrays hold now into the tables that its leaves read.
#pragma once

#include <cstdint>

#include "core/elements.h"
#include "core/mask/leaf.h"
#include "core/sequences.h"

namespace attnkit {

/// One of the caller's mask arrays, as [sequences, heads, rows, columns].
struct MaskArray {
  const void* data = nullptr;
  DType dtype = DType::kInt32;
  std::int64_t sequence_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;
};

/// Fills one leaf's table, which is [sequences, heads, rows, row_entries], in passes over all its
/// entries. No value in the caller's arrays leads out of bounds.
struct TableJob {
  /// The passes of a DocumentFinder. Other kinds of table have only the first.
  enum Pass : std::uint8_t { kClear, kEnter, kLookUp, kMostPasses };

  MaskLeaf::Kind kind = MaskLeaf::Kind::kRanges;
  std::int64_t entries = 0;
  void* table = nullptr;
  int heads = 1, rows = 1, row_entries = 1;
  MaskArray start, values;  ///< `start.data` is null where ranges begin at 0
  int bits = 0;             ///< in a row of bits
  int bits_per_flag = 1;
  Sequences sequences;  ///< kDocuments

  [[nodiscard]] ATTNKIT_HOST_DEVICE int passes() const {
    return kind == MaskLeaf::Kind::kDocuments ? kMostPasses : 1;
  }

  /// On the host, the entries of pass kEnter must not run at the same time.
  ATTNKIT_HOST_DEVICE void fill(int pass, std::int64_t entry) const {
    if (kind == MaskLeaf::Kind::kDocuments) return find_document(pass, entry);
    const std::int64_t table_row = entry / row_entries, slice = table_row / rows;
    const auto offset_in = [&](const MaskArray& array) {
      return slice / heads * array.sequence_stride + slice % heads * array.head_stride +
             table_row % rows * array.row_stride;
    };
    const auto key_in = [&](const MaskArray& array) {
      return clamp_index(read_index(array.data, array.dtype, offset_in(array)), kMaxLength);
    };
    if (kind >= MaskLeaf::Kind::kBlocks) {
      const auto* flags = static_cast<const std::uint8_t*>(values.data) + offset_in(values);
      const int first = static_cast<int>(entry % row_entries) * kKeysPerWord;
      static_cast<std::uint32_t*>(table)[entry] = word_of(flags, first);
    } else {
      static_cast<Range*>(table)[entry] = {start.data != nullptr ? key_in(start) : 0,
                                           key_in(values)};
    }
  }

 private:
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t word_of(const std::uint8_t* flags,
                                                          int first) const {
    const int end = min_of(first + kKeysPerWord, bits);
    std::uint32_t word = 0;
    int bit = first;
    if (bits_per_flag == 1 && values.column_stride == 1) {
      for (; bit + 8 <= end; bit += 8) word |= eight_flags(flags + bit) << (bit - first);
    }
    for (int column = bit / bits_per_flag; bit < end; ++column) {
      const int next = min_of((column + 1) * bits_per_flag, end);
      if (flags[column * values.column_stride] != 0) word |= bits_of({bit, next}, first);
      bit = next;
    }
    return word;
  }

  /// Bit n says whether byte n is non-zero.
  ATTNKIT_HOST_DEVICE static std::uint32_t eight_flags(const std::uint8_t* flags) {
    constexpr std::uint64_t kLowBits = 0x7F7F7F7F7F7F7F7F;
    std::uint64_t bytes = 0;
#ifdef __CUDA_ARCH__
    // A copy of unknown alignment would go byte by byte.
    if (reinterpret_cast<std::uintptr_t>(flags) % sizeof(bytes) == 0) {
      bytes = *reinterpret_cast<const std::uint64_t*>(flags);
    } else
#endif
    {
      memcpy(&bytes, flags, sizeof(bytes));
    }
    const std::uint64_t top_bits = (((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits;
    return static_cast<std::uint32_t>(top_bits * 0x0002040810204081 >> 56);
  }

  /// The finder's slots follow the table. It stays inside the token's sequence, since packed
  /// sequences may reuse each id.
  ATTNKIT_HOST_DEVICE void find_document(int pass, std::int64_t entry) const {
    auto* documents = static_cast<Document*>(table);
    auto* slots = reinterpret_cast<DocumentFinder::Slot*>(documents + entries);
    if (pass == kClear) {
      documents[entry] = {};
      return DocumentFinder::clear(slots, entry);
    }
    const std::int64_t slice = entry / rows;
    const auto token = static_cast<int>(entry % rows);
    Range within{0, rows};
    if (sequences.packed() && sequences.count > 0) {
      const int index = sequences.k_offsets.sequence_of(token, sequences.count);
      within = sequences.k_offsets.tokens_of(index, rows, kMaxLength);
    }
    if (!within.contains(token)) return;

    const std::int64_t id_bytes = values.dtype == DType::kInt64 ? 8 : 4;
    const char* ids =
        static_cast<const char*>(values.data) + slice * values.sequence_stride * id_bytes;
    const DocumentFinder finder({ids, values.dtype, values.row_stride},
                                slots + slice * rows * DocumentFinder::kSlotsPerToken, within);
    if (pass == kEnter) return finder.enter(token);
    documents[entry] = finder.look_up(token);
  }
};

}  // namespace attnkit
