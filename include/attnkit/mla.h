// Multi-head latent attention: every head's keys and values are projections of one shared latent.
//
// Results, masks and packing are as in attention.h, and caches as in cache.h.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attnkit/attention.h"
#include "attnkit/cache.h"

namespace attnkit {

/// With cu_seqlens, arrays have one axis of tokens in place of [batch, seq].
struct MlaInputs {
  TensorView q;          ///< [batch, Sq, heads, dim]
  TensorView kv_latent;  ///< [batch, Sk, rank]
  TensorView w_up_k;     ///< [rank, heads, dim]
  TensorView w_up_v;     ///< [rank, heads, v_dim]
  /// Both or neither, already rotated: [batch, Sq, heads, rope_dim] and [batch, Sk, rope_dim].
  OptionalTensor q_rope{}, k_rope{};
};

/// These mean what they do in AttentionOptions.
struct MlaOptions {
  bool causal = true;
  Mask mask{};
  /// Defaults to 1 / sqrt(dim + rope_dim).
  std::optional<double> scale{};
  OptionalTensor cu_seqlens_q{}, cu_seqlens_k{};
  /// What `plan_mask` filled for the same batch, lengths, heads, causal, mask and cu_seqlens.
  const void* mask_plan = nullptr;
};

/// The absorbed form: attends to the latents themselves and never forms a key or a value. It suits
/// small ranks. For long sequences at a large rank, expand a few heads at a time with a matrix
/// library and call `attention`.
void mla_attention(const MlaInputs& inputs, const AttentionResults& results,
                   const MlaOptions& options = {}, const Context& context = {});

/// Says which kernel `mla_attention` would take.
std::string explain_mla(const MlaInputs& inputs, const MlaOptions& options = {},
                        const Context& context = {});

struct LatentCache {
  /// [batch, capacity, rank + rope_dim], or [pages, page_size, rank + rope_dim] with a block table.
  /// A token's whole row is its key, and the first `rank` columns are its value.
  /// It has the dtype of the queries, or is fp8 e4m3 under 16-bit queries. Under bf16 queries of
  /// 512 + 64, an fp8 cache may instead have FlashMLA's rows of 656 bytes, which hold their scales.
  TensorView tokens;
  /// [batch]: how many tokens are there, the queries' own included.
  TensorView lengths;
  std::int64_t rank = 0;
  /// [batch, max_pages]
  OptionalTensor block_table{};
  /// Of an fp8 cache's keys and values alike. There is one KV head.
  CacheScale scale{};
};

struct MlaDecodeOptions {
  /// Required: the model's scale depends on its head dimension, which absorbed queries do not show.
  std::optional<double> scale{};
  /// These mean what they do in CacheOptions. True cancels the prefix of a prefix_lm mask.
  bool causal = true;
  Mask mask{};
  OptionalTensor sinks{};
  OptionalTensor cu_seqlens_q{};
};

/// `q` is [batch, Sq, heads, rank + rope_dim], with w_up_k already absorbed into it. `out` is
/// [batch, Sq, heads, rank], for the caller to project by w_up_v. With cu_seqlens_q, both have one
/// axis of tokens in place of [batch, Sq].
void mla_decode(const TensorView& q, const LatentCache& cache, const AttentionResults& results,
                const MlaDecodeOptions& options, const Context& context = {});

/// Says which kernel `mla_decode` would take.
std::string explain_mla_decode(const TensorView& q, const LatentCache& cache,
                               const MlaDecodeOptions& options, const Context& context = {});

}  // namespace attnkit
