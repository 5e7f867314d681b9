// Checks the arguments of latent attention and of decoding from a latent cache.
#include <cmath>

#include "core/cache/checks.h"
#include "core/describe.h"
#include "core/dispatch.h"
#include "core/layout.h"

namespace attnkit {
namespace {

/// One axis of an argument, counted from the first.
struct Axis {
  const Argument& array;
  int index;

  [[nodiscard]] std::int64_t extent() const { return array.view().shape[index]; }
};

Axis last_axis(const Argument& array) { return {array, array.view().rank - 1}; }

void expect_match(std::string_view what, Axis axis, Axis other) {
  if (axis.extent() == other.extent()) return;
  refuse(axis.array.name(), text(what, " ", other.extent(), " like ", other.array.name()),
         text(axis.extent(), " in shape ", shape_of(axis.array.view())));
}

/// An array of the device and dtype of `q`, whose `rank` axes are described by `axes`.
Argument operand(const Argument& q, std::string_view name, const TensorView& view, int rank,
                 std::string_view axes) {
  const Argument array(name, view);
  array.expect_device_of(q);
  array.expect_dtype_of(q);
  expect_rank(array, rank, axes);
  if (last_axis(array).extent() == 0) array.refuse_shape("a last axis of at least 1");
  return array;
}

/// Both have [batch, seq], or [tokens] when packed, as their first axes.
void expect_same_tokens(const Argument& array, const Argument& other, bool packed) {
  expect_match(packed ? "token count" : "batch size", {array, 0}, {other, 0});
  if (!packed) expect_match("length", {array, 1}, {other, 1});
}

void check_up_projection(const Argument& weights, const Argument& q, const Argument& latent) {
  expect_match("rank", {weights, 0}, last_axis(latent));
  expect_match("head count", {weights, 1}, {q, q.view().rank - kHeadAxis});
}

void check_rope(const MlaInputs& inputs, const Argument& q, const Argument& latent, bool packed) {
  if (!inputs.q_rope) refuse("q_rope", "an array to go with k_rope", "none");
  if (!inputs.k_rope) refuse("k_rope", "an array to go with q_rope", "none");
  const Argument q_rope =
      operand(q, "q_rope", *inputs.q_rope, q.view().rank,
              packed ? "[tokens, heads, rope_dim]" : "[batch, seq, heads, rope_dim]");
  const Argument k_rope = operand(q, "k_rope", *inputs.k_rope, latent.view().rank,
                                  packed ? "[tokens, rope_dim]" : "[batch, seq, rope_dim]");
  expect_same_tokens(q_rope, q, packed);
  expect_same("head count", kHeadAxis, q_rope, q);
  expect_same_tokens(k_rope, latent, packed);
  expect_match("RoPE dimension", last_axis(k_rope), last_axis(q_rope));
}

TensorView as_one_head(const TensorView& rows) { return with_axis(rows, rows.rank - 1); }

bool holds_scaled_rows(const Argument& tokens, const Argument& q) {
  return tokens.view().dtype == DType::kFloat8E4M3 &&
         last_axis(tokens).extent() == ScaledRow::kBytes &&
         last_axis(q).extent() == ScaledRow::kRank + ScaledRow::kRope;
}

void check_scaled_rows(const LatentCache& cache, const Argument& q) {
  const std::string rows = text(" with fp8 rows of ", ScaledRow::kBytes, " bytes");
  if (q.view().dtype != DType::kBFloat16) {
    refuse<TypeError>("q", text("dtype ", DType::kBFloat16, rows), text(q.view().dtype));
  }
  if (cache.rank != ScaledRow::kRank) {
    refuse("rank", text(ScaledRow::kRank, rows), text(cache.rank));
  }
  if (cache.scale.factor != 1.0 || cache.scale.per_head) {
    refuse("cache_scale", text("no scale", rows, ", which hold their own"), "one");
  }
  const TensorView tokens = broadcasting(cache.tokens);
  if (tokens.device == kNoDevice || tokens.elements() == 0) return;
  constexpr int kAlignment = 16;
  const auto address = reinterpret_cast<std::intptr_t>(tokens.data);
  if (tokens.strides[2] != 1 ||
      (address | tokens.strides[0] | tokens.strides[1]) % kAlignment != 0) {
    refuse("cache", text("contiguous rows that start at multiples of ", kAlignment, " bytes"),
           text("strides ", Extents(cache.tokens.strides).first(3), " from address ", tokens.data));
  }
}

}  // namespace

MlaProblem describe(const MlaInputs& inputs, const MlaOptions& options) {
  const bool packed = is_packed(options);
  const Argument q("q", inputs.q);
  q.expect_floats();
  expect_layout(q, packed);
  const Argument latent =
      operand(q, "kv_latent", inputs.kv_latent, inputs.q.rank - 1,
              packed ? "[tokens, rank] with cu_seqlens_q" : "[batch, seq, rank]");
  if (!packed) expect_match("batch size", {latent, 0}, {q, 0});
  const Argument w_up_k = operand(q, "w_up_k", inputs.w_up_k, 3, "[rank, heads, dim]");
  check_up_projection(w_up_k, q, latent);
  expect_match("head dimension", last_axis(w_up_k), last_axis(q));
  check_up_projection(operand(q, "w_up_v", inputs.w_up_v, 3, "[rank, heads, v_dim]"), q, latent);

  MlaProblem problem;
  problem.w_up_k = inputs.w_up_k;
  problem.w_up_v = inputs.w_up_v;
  if (inputs.q_rope || inputs.k_rope) {
    check_rope(inputs, q, latent, packed);
    problem.q_rope = with_rank(*inputs.q_rope, 4);
    problem.k_rope = with_rank(as_one_head(*inputs.k_rope), 4);
  }
  const TensorView latents = as_one_head(inputs.kv_latent);
  const double default_scale = 1.0 / std::sqrt(extent(q, kDimAxis) + problem.rope_dim());
  problem.attention = describe_options({inputs.q, latents, latents},
                                       {.causal = options.causal,
                                        .mask = options.mask,
                                        .scale = options.scale.value_or(default_scale),
                                        .cu_seqlens_q = options.cu_seqlens_q,
                                        .cu_seqlens_k = options.cu_seqlens_k,
                                        .mask_plan = options.mask_plan},
                                       Keys::kGiven);
  return problem;
}

CacheProblem describe(const TensorView& queries, const LatentCache& cache,
                      const MlaDecodeOptions& options) {
  const Argument q("q", queries);
  q.expect_floats();
  const bool packed = options.cu_seqlens_q.has_value(), paged = cache.block_table.has_value();
  expect_axes(q, packed ? 3 : 4,
              packed ? "[tokens, heads, rank + rope_dim] with cu_seqlens_q"
                     : "[batch, seq, heads, rank + rope_dim]");
  const Argument tokens("cache", cache.tokens);
  tokens.expect_device_of(q);
  expect_cache_dtype(tokens, q);
  expect_rank(tokens, 3,
              paged ? "[pages, page_size, rank + rope_dim]" : "[batch, capacity, rank + rope_dim]");
  const bool scaled_rows = holds_scaled_rows(tokens, q);
  if (scaled_rows) {
    check_scaled_rows(cache, q);
  } else {
    expect_match("width", last_axis(tokens), last_axis(q));
  }
  const std::int64_t width = extent(q, kDimAxis);
  if (cache.rank < 1 || cache.rank > width) {
    refuse("rank", text("a number from 1 to ", width, ", the width of cache"), text(cache.rank));
  }
  if (!options.scale) refuse("scale", "the model's, usually (dim + rope_dim) ** -0.5", "none");
  if (paged && cache.tokens.shape[1] == 0) tokens.refuse_shape("a page size of at least 1");
  const std::int64_t sequences =
      packed ? offsets_beside(q, "cu_seqlens_q", *options.cu_seqlens_q).view().shape[0] - 1
             : queries.shape[0];
  if (!paged && cache.tokens.shape[0] != sequences) {
    tokens.refuse_shape(text("batch size ", sequences, packed ? " like cu_seqlens_q" : " like q",
                             " (a paged cache needs block_table)"));
  }

  TensorView keys = as_one_head(cache.tokens);
  keys.shape[3] = width;
  TensorView values = keys;
  values.shape[3] = cache.rank;
  const CacheScale scale = describe_scale("cache_scale", cache.scale, q, keys);
  CacheProblem problem = describe(
      CacheInputs{queries}, KvCache{keys, values, cache.lengths, cache.block_table, scale, scale},
      CacheOptions{.causal = options.causal,
                   .mask = options.mask,
                   .scale = options.scale,
                   .sinks = options.sinks,
                   .cu_seqlens_q = options.cu_seqlens_q});
  problem.latent = true;
  problem.scaled_rows = scaled_rows;
  return problem;
}

}  // namespace attnkit
