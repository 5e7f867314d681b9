// Checks the arguments of a call on a KV cache.
#include <algorithm>

#include "core/cache/checks.h"
#include "core/describe.h"
#include "core/layout.h"
#include "core/mask/lowering.h"
#include "core/row_arrays.h"

namespace attnkit {
namespace {

void check_caches(const Argument& q, const Argument& k_cache, const Argument& v_cache, bool paged) {
  expect_cache_dtype(k_cache, q);
  v_cache.expect_dtype_of(k_cache);
  for (const Argument* array : {&k_cache, &v_cache}) {
    array->expect_device_of(q);
    expect_axes(*array, 4,
                paged ? "[pages, page_size, kv_heads, dim]" : "[batch, capacity, kv_heads, dim]");
  }
  expect_same(paged ? "page count" : "batch size", kBatchAxis, v_cache, k_cache);
  expect_same(paged ? "page size" : "capacity", kSeqAxis, v_cache, k_cache);
  expect_heads_and_keys_agree(q, k_cache, v_cache);
}

/// How many tokens a sequence can hold.
std::int64_t capacity_of(const Argument& q, const Argument& k_cache, const OptionalTensor& table) {
  const std::int64_t page_size = extent(k_cache, kSeqAxis);
  if (!table) return page_size;
  if (page_size == 0) k_cache.refuse_shape("a page size of at least 1");
  const Argument ids = indices_beside(q, "block_table", *table);
  if (table->rank != 2) ids.refuse_shape("2 axes [batch, max_pages]");
  if (table->shape[1] > kMaxLength / page_size) {
    ids.refuse_shape(text("at most ", kMaxLength, " tokens in a row of pages of ", page_size));
  }
  return table->shape[1] * page_size;
}

TensorView shape_only(const TensorView& cache, std::int64_t capacity) {
  return {nullptr, cache.dtype, cache.device, 4, {0, capacity, cache.shape[2], cache.shape[3]}};
}

void expect_row_for_each(int sequences, const Argument& k_cache, const OptionalTensor& table) {
  const Argument rows = table ? Argument("block_table", *table) : k_cache;
  if (rows.view().shape[0] != sequences) {
    rows.refuse_shape(text("batch size ", sequences, ", the number of sequences in q",
                           table ? "" : " (a paged cache needs block_table)"));
  }
}

/// One number serves the whole batch.
TensorView describe_lengths(const Argument& lengths, int sequences) {
  TensorView view = with_rank(lengths.view(), 1);
  if (lengths.view().rank == 0) view.shape[0] = sequences;
  if (view.rank != 1 || view.shape[0] != sequences) {
    lengths.refuse_shape(text("shape [batch] = [", sequences, "]"));
  }
  return view;
}

void check_new_tokens(const Argument& q, const Argument& tokens, const Argument& cache) {
  const bool packed = q.view().rank == 3;
  expect_tokens(tokens, q, packed);
  if (packed) expect_same("token count", kSeqAxis, tokens, q);
  expect_same("head count", kHeadAxis, tokens, cache);
  expect_same("head dimension", kDimAxis, tokens, cache);
  cache.expect_writable();
}

bool is_causal(const CacheOptions& options) {
  if (options.causal) return *options.causal;
  if (std::ranges::count(options.mask.nodes(), Mask::Node::Kind::kPrefix, &Mask::Node::kind) > 0) {
    refuse("causal", "an explicit value with a prefix_lm mask, whose prefix true cancels", "none");
  }
  return true;
}

}  // namespace

void expect_inputs_apart(const UpdatedArray& updated, const CacheProblem& problem) {
  const AttentionProblem& attention = problem.attention;
  updated.expect_apart("q", attention.q);
  updated.expect_apart("k", problem.new_k);
  updated.expect_apart("v", problem.new_v);
  updated.expect_apart("cache_lens", problem.cache.lengths);
  updated.expect_apart("block_table", problem.cache.block_table);
  updated.expect_apart(problem.latent ? "cache_scale" : "k_scale", problem.cache.k_scale.per_head);
  updated.expect_apart("v_scale", problem.cache.v_scale.per_head);
  updated.expect_apart("alibi_slopes", attention.alibi_slopes);
  updated.expect_apart("sinks", attention.sinks);
  if (attention.packing) updated.expect_apart("cu_seqlens_q", attention.packing->cu_seqlens_q);
  for (const Mask::Node& node : attention.mask) {
    updated.expect_apart("mask", node.start);
    updated.expect_apart("mask", node.values);
  }
}

ForwardArrays describe_results(const AttentionResults& results, const TensorView& q,
                               const CacheProblem& problem) {
  const ForwardArrays arrays = RowArrays(q, problem.attention).results(results);
  const auto expect_outside = [&](std::string_view name, const TensorView& view) {
    const UpdatedArray cache({name, view});
    cache.expect_apart("out", arrays.out);
    cache.expect_apart("lse", arrays.lse);
  };
  TensorView keys = problem.cache.k;
  if (problem.scaled_rows) keys.shape[3] = ScaledRow::kBytes;
  expect_outside(problem.latent ? "cache" : "k_cache", keys);
  if (!problem.latent) expect_outside("v_cache", problem.cache.v);
  const UpdatedArray out({"out", arrays.out});
  out.expect_apart("lse", arrays.lse);
  expect_inputs_apart(out, problem);
  return arrays;
}

CacheProblem describe(const CacheInputs& inputs, const KvCache& cache,
                      const CacheOptions& options) {
  const Argument q("q", inputs.q), k_cache("k_cache", cache.k), v_cache("v_cache", cache.v);
  q.expect_floats();
  expect_layout(q, options.cu_seqlens_q.has_value());
  check_caches(q, k_cache, v_cache, cache.block_table.has_value());
  const std::int64_t capacity = capacity_of(q, k_cache, cache.block_table);

  CacheProblem problem;
  AttentionProblem& attention = problem.attention;
  attention =
      describe_options({inputs.q, shape_only(cache.k, capacity), shape_only(cache.v, capacity)},
                       {.causal = is_causal(options),
                        .mask = options.mask,
                        .scale = options.scale,
                        .softcap = options.softcap,
                        .alibi_slopes = options.alibi_slopes,
                        .sinks = options.sinks,
                        .cu_seqlens_q = options.cu_seqlens_q},
                       Keys::kCached);
  const int sequences = attention.sequences();
  attention.k.shape[0] = attention.v.shape[0] = sequences;
  expect_row_for_each(sequences, k_cache, cache.block_table);
  problem.cache = {cache.k,
                   cache.v,
                   describe_lengths(indices_beside(q, "cache_lens", cache.lengths), sequences),
                   cache.block_table,
                   describe_scale("k_scale", cache.k_scale, q, cache.k),
                   describe_scale("v_scale", cache.v_scale, q, cache.v)};

  if (inputs.k && inputs.v) {
    const Argument k("k", *inputs.k), v("v", *inputs.v);
    check_new_tokens(q, k, k_cache);
    check_new_tokens(q, v, v_cache);
    expect_same("length", kSeqAxis, v, k);
    problem.new_k = with_rank(k.view(), 4);
    problem.new_v = with_rank(v.view(), 4);
    const UpdatedArray keys(k_cache);
    keys.expect_apart("v_cache", cache.v);
    expect_inputs_apart(keys, problem);
    expect_inputs_apart(UpdatedArray(v_cache), problem);
  } else if (inputs.k || inputs.v) {
    refuse(inputs.k ? "v" : "k", text("new tokens to go with ", inputs.k ? "k" : "v"), "none");
  }

  problem.max_k_len = attention.k_len();
  if (const auto& lengths = options.mask.lengths()) {
    problem.max_k_len = clamp_index(lengths->keys, problem.max_k_len);
  }
  for (const Mask::Node& node : attention.mask) {
    if (node.kind != Mask::Node::Kind::kBlocks) continue;
    problem.max_k_len = std::min(problem.max_k_len, keys_covered(node));
  }
  problem.batch_invariant = options.batch_invariant;
  return problem;
}

}  // namespace attnkit
