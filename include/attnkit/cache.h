// Attention over a KV cache, contiguous or paged, to which new tokens are appended first.
//
// A sequence's queries are aligned with the end of its keys. Slots and table entries that none of
// its queries sees may hold anything. A sequence with a bad length or page id, with no room for its
// new tokens, or that would append to a slot which the call uses for another key, is an error on
// the CPU; on a GPU its results are NaN and its cache is left alone.
//
// Neither `out` nor a cache that is written may share an element with another array of the call.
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
  /// True if absent. It must be given with a prefix_lm mask, whose prefix true cancels.
  std::optional<bool> causal{};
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

struct WrittenCache {
  /// [pages, page_size, kv_heads, dim]. A latent cache is [pages, page_size, dim] and has no `v`.
  /// They have the dtype of the tokens, or are fp8 e4m3 under 16-bit tokens.
  TensorView k;
  OptionalTensor v{};
  CacheScale k_scale{}, v_scale{};
};

struct SlotTokens {
  /// [tokens, kv_heads, dim]. For a latent cache it is [tokens, dim], and there is no `v`.
  TensorView k;
  OptionalTensor v{};
  /// [tokens], each page * page_size + offset. A negative one skips its token.
  TensorView slots;
};

/// Puts each token at its slot. A slot past the cache or named twice is an error on the CPU. A GPU
/// skips the former, and takes each element of the latter from one of the tokens that name it.
void write_cache(const WrittenCache& cache, const SlotTokens& tokens, const Context& context = {});

}  // namespace attnkit
