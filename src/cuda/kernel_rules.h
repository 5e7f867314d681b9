// The options and rules by which the table of kernels says what each one takes.
#pragma once

#include <array>

#include "cuda/gather/choice.h"
#include "cuda/kernels.h"
#include "cuda/ops/arrays.h"
#include "cuda/portable/attention/kernels.h"
#include "cuda/portable/cache/kernels.h"
#include "cuda/sm90/gather/kernels.h"
#include "cuda/sm90/gather/tuning.h"

namespace attnkit::gpu {

inline constexpr auto kOptions = std::to_array<Rule>({
    {"planned mask", [](const Call& of) { return !of.problem.mask.empty(); }},
    {"packing", [](const Call& of) { return of.problem.packing.has_value(); }},
    {"sinks", [](const Call& of) { return of.problem.sinks.has_value(); }},
    {"softcap", [](const Call& of) { return of.problem.softcap != 0.0; }},
    {"ALiBi", [](const Call& of) { return of.problem.alibi_slopes.has_value(); }},
    {"bias", [](const Call& of) { return of.problem.bias.has_value(); }},
    {"dropout", [](const Call& of) { return of.problem.dropout.probability != 0.0; }},
    {"scale of 0 or less", [](const Call& of) { return of.problem.scale < kSmallestUnit; }},
    {"deterministic", [](const Call& of) { return of.problem.deterministic; }},
    {"appending", [](const Call& of) { return of.cached && of.cached->new_k; }},
    {"batch invariance", [](const Call& of) { return of.cached && of.cached->batch_invariant; }},
    {"fp8 cache", [](const Call& of) { return of.k().dtype == DType::kFloat8E4M3; }},
    {"unaligned rows",
     [](const Call& of) {
       return !has_aligned_rows(of.problem.q) || !has_aligned_rows(of.k()) ||
              !has_aligned_rows(of.v());
     }},
});

/// A name that is not among the options does not compile.
consteval Options named(std::initializer_list<std::string_view> names) {
  Options bits = 0;
  for (const std::string_view name : names) {
    std::size_t at = 0;
    while (kOptions.at(at).phrase != name) ++at;
    bits |= 1U << at;
  }
  return bits;
}

inline constexpr Options kUnaligned = named({"unaligned rows"});
inline constexpr Options kLayouts = kUnaligned | named({"packing", "scale of 0 or less"});
inline constexpr Options kScores = kLayouts | named({"planned mask", "sinks", "softcap", "ALiBi"});
inline constexpr Options kAttention = kScores | named({"bias", "dropout", "deterministic"});
inline constexpr Options kSplitKv = kAttention & ~named({"packing", "bias", "dropout"});
inline constexpr Options kWide =
    named({"planned mask", "packing", "sinks", "deterministic", "unaligned rows"});
inline constexpr Options kWideCache =
    (kWide & ~named({"deterministic"})) | named({"appending", "batch invariance", "fp8 cache"});
inline constexpr Options kCache = kScores | named({"appending", "batch invariance", "fp8 cache"});

inline constexpr Rule kAnyDims{
    "head dims up to 576",
    [](const Call& of) { return max_of(of.problem.qk_dim(), of.problem.v_dim()) <= kMaxGpuDim; }};

inline constexpr Rule kTiledDims{
    "head dims up to 256 that are multiples of 16 bytes", [](const Call& of) {
      static_assert(sm90::kWidestDim == 256 && portable::kWidestDim == 256);
      const auto fits = [&](int dim) {
        return dim <= 256 && dim * size_of(of.k().dtype) % 16 == 0;
      };
      return fits(of.problem.qk_dim()) && fits(of.problem.v_dim());
    }};

inline bool fits_wide_tiles(const Call& of) {
  const int qk = of.problem.qk_dim(), v = of.problem.v_dim();
  const int multiple = 16 / size_of(of.k().dtype);
  return qk <= 576 && v <= 512 && qk % multiple == 0 && v % multiple == 0;
}

inline constexpr Rule kGatheredDims{"head dims up to 576/512 that are multiples of 16 bytes",
                                    fits_wide_tiles};

inline constexpr Rule kWideDims{
    "head dims above 256, up to 576/512, that are multiples of 16 bytes", [](const Call& of) {
      return fits_wide_tiles(of) && max_of(of.problem.qk_dim(), of.problem.v_dim()) > 256;
    }};

inline constexpr Rule kScanDims{
    "head dims that are multiples of 8, up to 128 for q and k", [](const Call& of) {
      const int dim = of.problem.qk_dim();
      return dim <= sm90::kWidestScanDim && dim % 8 == 0 && of.problem.v_dim() % 8 == 0;
    }};

inline bool has_few_queries(const Call& of) {
  constexpr int kFewestKeys = 256;
  return of.problem.q_len() <= kMostDecodedQueries && of.problem.k_len() >= kFewestKeys;
}

inline constexpr Rule kFewQueries{"up to 64 queries over 256 keys or more", has_few_queries};

/// Packed sequences that are as many as their tokens are taken for single steps.
inline bool has_many_rows(const Call& of) {
  const AttentionProblem& problem = of.problem;
  const bool steps = problem.q_len() == (problem.packing ? problem.sequences() : 1);
  return !steps && problem.q_len() > 1 &&
         std::int64_t{problem.q_len()} * problem.heads() >
             std::int64_t{sm90::kMostDecodedRows} * problem.kv_heads();
}

inline constexpr Rule kManyRows{
    "over 64 rows for a KV head, unless packed tokens are as many as sequences", has_many_rows};

/// Whether whole tiles of queries would leave a fifth of an H100 idle over long keys.
inline bool has_few_tiles(const Call& of) {
  constexpr int kBlocks = 132, kTileRows = 128, kFewestKeys = 2048;
  const AttentionProblem& problem = of.problem;
  const std::int64_t tiles =
      std::int64_t{problem.batch()} * problem.heads() * ceil_div(problem.q_len(), kTileRows);
  return problem.k_len() >= max_of(kFewestKeys, 4 * problem.q_len()) && tiles <= 2 * kBlocks &&
         5 * tiles < 4 * round_up(tiles, kBlocks);
}

inline bool has_numbered_rows(const Call& of) {
  return sm90::RowNumbering::of(of.k(), of.v(), of.cached && of.cached->cache.block_table)
      .has_value();
}

inline bool holds_latents(const Call& of) {
  return of.k().shape[2] == 1 && starts_rows_of(of.v(), of.k());
}

inline bool is_wide_step(const Call& of) {
  return of.problem.q_len() <= kMostDecodedQueries && of.problem.k_len() > 0;
}

inline constexpr Rule kFewSelected{"selections of few keys", [](const Call& of) {
                                     return gathers_faster(of.problem, sm90::kForwardStep) &&
                                            has_numbered_rows(of);
                                   }};
inline constexpr Rule kFewerSelected{
    "selections of fewer keys than the forward", [](const Call& of) {
      return gathers_faster(of.problem, sm90::backward_step(sm90::dims_of(of.k(), of.v()))) &&
             has_numbered_rows(of);
    }};
inline constexpr Rule kFewSelectedForSm80{
    "selections of few keys",
    [](const Call& of) { return gathers_faster(of.problem, portable::gather_step(of.problem)); }};
inline constexpr Rule kVeryFewSelected{
    "selections of under 1 key in 48, or packed",
    [](const Call& of) { return is_too_sparse_for_tiles(of.problem); }};

/// The general kernels round scores otherwise, by enough to show in fp32 gradients. So they take
/// both passes or neither.
inline constexpr Rule kPlainIfFp32{
    "fp32 only with no modifier, and not if deterministic or decoded", [](const Call& of) {
      const AttentionProblem& problem = of.problem;
      return problem.q.dtype != DType::kFloat32 ||
             (portable::variant_for(problem, /*backward=*/true) <= Features::kMasked &&
              !(has_few_queries(of) && !problem.packing));
    }};

}  // namespace attnkit::gpu
