// A checked, normalised call on a KV cache, and where its sequences and keys lie.
#pragma once

#include <cfloat>
#include <cstdint>

#include "attnkit/cache.h"
#include "core/attention/problem.h"
#include "core/sequences.h"

namespace attnkit {

/// What an fp8 cache may be scaled by: a positive number that is normal in fp32.
template <class Real>
ATTNKIT_HOST_DEVICE bool is_valid_scale(Real scale) {
  return scale >= FLT_MIN && scale <= FLT_MAX;
}

/// A row of a latent cache in FlashMLA's fp8 form: the latent in e4m3, an fp32 scale for each run
/// of its columns, and the RoPE part in bf16.
struct ScaledRow {
  static constexpr int kRank = 512, kRope = 64, kColumnsPerScale = 128;
  static constexpr int kScalesAt = kRank, kRopeAt = kScalesAt + 4 * kRank / kColumnsPerScale;
  static constexpr int kBytes = kRopeAt + 2 * kRope;
};

struct CacheProblem {
  /// Its k and v hold no data and give only the shape [batch, capacity, kv_heads, dim], where the
  /// capacity of a paged cache is max_pages * page_size. When packed, both of its cu_seqlens are
  /// cu_seqlens_q. It has no bias, dropout or mask plan.
  AttentionProblem attention;
  /// Without a block table, sequence b has the one page b. Each `per_head` is [kv_heads].
  KvCache cache;
  OptionalTensor new_k, new_v;  ///< [batch, seq, kv_heads, dim]; packed arrays have batch 1
  /// The longest sequence that the capacity and the dense or block masks cover.
  int max_k_len = 0;
  bool batch_invariant = false;
  /// Whether the caller gave one latent `cache`, of which k and v are views with one scale.
  bool latent = false;
  /// Whether k and v, which show 576 and 512 columns of fp8, stand for aligned ScaledRows.
  bool scaled_rows = false;
};

struct CacheWriteProblem {
  /// The keys or the values.
  struct Part {
    TensorView tokens;   ///< [1, tokens, kv_heads, dim]
    TensorView cache;    ///< [pages, page_size, kv_heads, dim]
    CacheScale scale{};  ///< its `per_head` is [kv_heads]
  };

  Part k;
  std::optional<Part> v{};
  TensorView slots;  ///< [tokens]

  [[nodiscard]] std::int64_t tokens() const { return slots.shape[0]; }
  [[nodiscard]] std::int64_t page_size() const { return k.cache.shape[1]; }
  [[nodiscard]] std::int64_t slot_count() const { return k.cache.shape[0] * page_size(); }
};

/// No value in the caller's index arrays leads these out of bounds.
struct CacheIndex {
  struct Entry {
    /// Its keys include the new tokens. It has no keys unless `well_formed`.
    Sequence sequence;
    int old_length = 0;
    bool well_formed = false;
  };

  TokenOffsets lengths;
  TokenOffsets table;  ///< the first row of the block table; null if there is none
  std::int64_t table_row_stride = 0;
  int pages = 0, page_size = 0;
  int max_k_len = 0;
  int appended = 0;  ///< tokens for each sequence, or -1 for as many as it has queries

  static CacheIndex of(const CacheProblem& problem) {
    const KvCache& cache = problem.cache;
    CacheIndex index;
    index.lengths = {cache.lengths.data, cache.lengths.dtype, cache.lengths.strides[0]};
    if (const auto& table = cache.block_table) {
      index.table = {table->data, table->dtype, table->strides[1]};
      index.table_row_stride = table->strides[0];
    }
    index.pages = static_cast<int>(cache.k.shape[0]);
    index.page_size = static_cast<int>(cache.k.shape[1]);
    index.max_k_len = problem.max_k_len;
    if (problem.new_k) {
      index.appended = problem.attention.packing ? -1 : static_cast<int>(problem.new_k->shape[1]);
    }
    return index;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int added_to(const Sequence& sequence) const {
    return appended < 0 ? sequence.q_len : appended;
  }

  /// Completes a sequence of which only the index and the queries are known.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Entry entry(Sequence sequence) const {
    const std::int64_t length = lengths[sequence.index];
    const int added = added_to(sequence);
    const bool fits = length >= 0 && length <= max_k_len - added;
    sequence.k_begin = 0;
    sequence.k_len = fits ? static_cast<int>(length) + added : 0;
    return {sequence, fits ? static_cast<int>(length) : 0, fits};
  }

  /// What the table holds, be it a page or not.
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t id(int sequence, int ordinal) const {
    return read_index(table.data, table.dtype,
                      sequence * table_row_stride + ordinal * table.stride);
  }

  /// The id of a sequence's page number `ordinal`, or -1 if the table names no page there.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int page(int sequence, int ordinal) const {
    if (table.data == nullptr) return sequence;
    const std::int64_t named = id(sequence, ordinal);
    return named >= 0 && named < pages ? static_cast<int>(named) : -1;
  }
};

}  // namespace attnkit
