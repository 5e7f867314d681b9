// Writes tokens to the slots of a cache that the caller names.
#include "attnkit/cache.h"
#include "core/cache/checks.h"
#include "core/dispatch.h"
#include "core/layout.h"
#include "core/overlap.h"

namespace attnkit {
namespace {

/// Checks one cache and its tokens against `k`, and gives both a head axis.
CacheWriteProblem::Part describe_part(const Argument& cache, const Argument& tokens,
                                      const Argument& k, bool latent) {
  tokens.expect_device_of(cache);
  tokens.expect_dtype_of(k);
  expect_cache_dtype(cache, k);
  if (latent) {
    expect_rank(cache, 3, "[pages, page_size, dim] without v_cache");
    expect_rank(tokens, 2, "[tokens, dim] without v");
    if (extent(cache, kDimAxis) == 0) cache.refuse_shape("a last axis of at least 1");
  } else {
    expect_axes(cache, 4, "[pages, page_size, kv_heads, dim]");
    expect_axes(tokens, 3, "[tokens, kv_heads, dim]");
    expect_same("head count", kHeadAxis, tokens, cache);
    expect_same("token count", kSeqAxis, tokens, k);
  }
  expect_same(latent ? "width" : "head dimension", kDimAxis, tokens, cache);
  cache.expect_writable();
  if (!latent) return {with_rank(tokens.view(), 4), cache.view()};
  return {with_rank(with_axis(tokens.view(), 1), 4), with_axis(cache.view(), 2)};
}

void expect_inputs_apart(const UpdatedArray& updated, const WrittenCache& cache,
                         const SlotTokens& tokens) {
  updated.expect_apart("k", tokens.k);
  updated.expect_apart("v", tokens.v);
  updated.expect_apart("slots", tokens.slots);
  updated.expect_apart("k_scale", cache.k_scale.per_head);
  updated.expect_apart("v_scale", cache.v_scale.per_head);
}

CacheWriteProblem::Part describe_values(const WrittenCache& cache, const SlotTokens& tokens,
                                        const Argument& k_cache, const Argument& k) {
  if (!cache.v) refuse("v_cache", "a cache to go with v", "none");
  if (!tokens.v) refuse("v", "new tokens to go with v_cache", "none");
  const Argument v_cache("v_cache", *cache.v);
  v_cache.expect_device_of(k_cache);
  v_cache.expect_dtype_of(k_cache);
  CacheWriteProblem::Part part = describe_part(v_cache, {"v", *tokens.v}, k, false);
  expect_same("page count", kBatchAxis, v_cache, k_cache);
  expect_same("page size", kSeqAxis, v_cache, k_cache);
  expect_same("head count", kHeadAxis, v_cache, k_cache);
  part.scale = describe_scale("v_scale", cache.v_scale, k_cache, part.cache);
  UpdatedArray(k_cache).expect_apart("v_cache", cache.v);
  expect_inputs_apart(UpdatedArray(v_cache), cache, tokens);
  return part;
}

CacheWriteProblem describe(const WrittenCache& cache, const SlotTokens& tokens) {
  const Argument k_cache("k_cache", cache.k), k("k", tokens.k);
  k.expect_floats();
  const bool latent = !cache.v && !tokens.v;
  CacheWriteProblem problem{.k = describe_part(k_cache, k, k, latent), .slots = tokens.slots};
  problem.k.scale = describe_scale("k_scale", cache.k_scale, k_cache, problem.k.cache);
  if (!latent) {
    problem.v = describe_values(cache, tokens, k_cache, k);
  } else if (cache.v_scale.factor != 1.0 || cache.v_scale.per_head) {
    refuse("v_scale", "no scale without v_cache (k_scale serves a latent cache)", "one");
  }
  indices_beside(k_cache, "slots", tokens.slots)
      .expect_shape(shape_of(tokens.k).first(1), "[tokens]");
  expect_inputs_apart(UpdatedArray(k_cache), cache, tokens);
  return problem;
}

}  // namespace

void write_cache(const WrittenCache& cache, const SlotTokens& tokens, const Context& context) {
  const CacheWriteProblem problem = describe(cache, tokens);
  checked_backend(problem, cache.k.device, context)->run(problem);
}

}  // namespace attnkit
