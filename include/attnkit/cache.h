// Attention over a KV cache, contiguous or paged, to which new tokens are appended first.
//
// A sequence's queries are aligned with the end of its keys. Slots and table entries that none of
// its queries sees may hold anything. A sequence with a bad length or page id, or with no room for
// its new tokens, is an error on the CPU; on a GPU its results are NaN and its cache is left alone.
#pragma once

#include <optional>
#include <string>

#include "attnkit/attention.h"

namespace attnkit {

/// An fp8 cache holds each value divided by `factor` and, if given, by its head's `per_head`.
struct CacheScale {
  double factor = 1.0;
  OptionalTensor per_head{};  ///< broadcasts to [kv_heads]
};

struct KvCache {
  /// [batch, capacity, kv_heads, dim], or [pages, page_size, kv_heads, dim] with a block table.
  /// They have the dtype of the queries, or are fp8 e4m3 under 16-bit queries.
  TensorView k, v;
  /// [batch]: how many tokens are already there. It is not changed.
  TensorView lengths;
  /// [batch, max_pages]
  OptionalTensor block_table{};
  CacheScale k_scale{}, v_scale{};
};

struct CacheInputs {
  /// [batch, seq, heads, dim], or [tokens, heads, dim] with cu_seqlens_q.
  TensorView q;
  /// Both or neither. Laid out as `q` is, with kv_heads; packed, there is one for each query.
  OptionalTensor k{}, v{};
};

/// These mean what they do in AttentionOptions. Keys count from the start of their sequence.
struct CacheOptions {
  bool causal = true;
  Mask mask{};
  std::optional<double> scale{};
  std::optional<double> softcap{};
  OptionalTensor alibi_slopes{};
  OptionalTensor sinks{};
  OptionalTensor cu_seqlens_q{};
  /// A sequence's results have the same bits whatever else is in the batch.
  bool batch_invariant = false;
};

void attention_with_cache(const CacheInputs& inputs, const KvCache& cache,
                          const AttentionResults& results, const CacheOptions& options = {},
                          const Context& context = {});

/// Says which kernel `attention_with_cache` would take.
std::string explain(const CacheInputs& inputs, const KvCache& cache,
                    const CacheOptions& options = {}, const Context& context = {});

}  // namespace attnkit
