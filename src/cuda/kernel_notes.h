// What `explain` says of each kernel in the table.
#pragma once

#include "core/checks.h"
#include "core/mask/lowering.h"
#include "cuda/gather/choice.h"
#include "cuda/kernels.h"
#include "cuda/ops/arrays.h"
#include "cuda/portable/attention/kernels.h"
#include "cuda/portable/cache/kernels.h"
#include "cuda/portable/linear/kernels.h"
#include "cuda/sm90/gather/tuning.h"
#include "cuda/sm90/short/tuning.h"
#include "cuda/sm90/wide/kernels.h"

namespace attnkit::gpu {

inline constexpr std::string_view kCopied = "is copied first";
inline constexpr std::string_view kByElement = "is read element by element";

inline Widths sm90_widths(const Call& of) {
  const auto [qk, v] = sm90::kernel_dims(of.problem);
  return {qk, v};
}

inline Widths sm90_decode_widths(const Call& of) {
  return {sm90::decode_dim(sm90::cache_dim(of.problem)),
          sm90::decode_dim(sm90::cache_dim(of.problem))};
}

inline Widths sm90_prefill_widths(const Call& of) {
  const auto [qk, v] = sm90::cache_dims(sm90::prefill_dim(of.problem));
  return {qk, v};
}

inline Widths portable_widths(const Call& of) {
  return {portable::padded_dim(of.problem), portable::padded_dim(of.problem)};
}

inline Widths portable_decode_widths(const Call& of) {
  const portable::RowsTuning tuning = portable::decode_tuning(portable::row_dim(of.problem));
  return {tuning.dim, tuning.v_dim};
}

inline Widths portable_gather_widths(const Call& of) {
  const portable::RowsTuning tuning = portable::gather_tuning(portable::row_dim(of.problem));
  return {tuning.dim, tuning.v_dim};
}

inline std::string in_tiles(int queries, int keys) {
  return text("forward in tiles of ", queries, " x ", keys);
}

inline std::string short_sequences(const AttentionProblem& of, bool backward) {
  const int limit = sm90::short_limit(of, backward);
  if (limit == 0) return "";
  return text("with a block for each head of a short sequence",
              of.packing ? text(" of up to ", limit, " tokens") : "");
}

inline std::string modifier_notes(const AttentionProblem& of, Features variant, bool stages_bias) {
  std::string answer =
      variant == Features::kGeneral ? " in the slower variant for any modifiers" : "";
  if (of.bias && !stages_bias) {
    answer += ", which reads the bias score by score";
  } else if (has_any(features_of(of), Features::kBias) && !has_aligned_rows(*of.bias)) {
    answer += ", on a copy of the bias with aligned rows";
  }
  return answer;
}

inline std::string sm90_tiles(const Call& of) {
  const std::string slabs = short_sequences(of.problem, /*backward=*/false);
  if (!slabs.empty() && !of.problem.packing) return "forward " + slabs;
  const sm90::HeadDims dims = sm90::kernel_dims(of.problem);
  const Features features = features_of(of.problem), variant = sm90::variant_for(of.problem);
  const auto tuning = sm90::forward_tuning(dims, variant);
  std::string answer = in_tiles(tuning.queries(), tuning.keys);
  answer += modifier_notes(of.problem, variant, sm90::stages_bias(dims, features));
  return slabs.empty() ? answer : text(answer, ", or ", slabs);
}

inline std::string portable_tiles(const Call& of) {
  const auto tuning = portable::forward_tuning(of.problem);
  return in_tiles(tuning.queries(), tuning.keys) +
         modifier_notes(of.problem, portable::variant_for(of.problem, /*backward=*/false),
                        portable::stages_bias(of.problem));
}

inline std::string portable_backward(const Call& of) {
  return of.problem.deterministic ? "in one pass that adds in order" : "in one pass";
}

inline std::string sm90_backward(const Call& of) {
  const auto tuning =
      sm90::backward_tuning(sm90::kernel_dims(of.problem), sm90::variant_for(of.problem));
  const std::string tiles = tuning.fused ? "in one pass" : "in two passes";
  const std::string slabs = short_sequences(of.problem, /*backward=*/true);
  return slabs.empty() ? tiles : of.problem.packing ? text(tiles, ", or ", slabs) : slabs;
}

inline std::string split_forward(const Call& /*call*/) {
  return "forward with split-KV over all blocks";
}

inline std::string split_cache(const Call& of) {
  std::string answer = "split-KV over all blocks";
  if (of.cached->batch_invariant) answer += " at fixed places, which is slower for small batches";
  return answer;
}

inline std::string small_pages(const Call& of) {
  const bool gathers =
      of.cached && of.cached->cache.block_table && of.k().shape[1] % sm90::kShortestRun != 0;
  return gathers ? "; pages of a multiple of 8 tokens are faster" : "";
}

inline std::string split_wide_cache(const Call& of) {
  return split_cache(of) +
         (of.k().dtype == DType::kFloat8E4M3 ? "; a 16-bit cache is faster" : small_pages(of));
}

inline Widths wide_widths(const Call& of) {
  const sm90::Dims dims = sm90::dims_of(of.k(), of.v());
  return {sm90::key_dim(dims), sm90::value_dim(dims)};
}

inline std::string gathered_tiles(const Call& of) {
  const SelectionSizes sizes = SelectionSizes::of(of.problem);
  const bool alone = of.cached != nullptr && of.cached->batch_invariant;
  const int tokens = alone ? 1 : tokens_per_list(of.problem, sizes, sm90::kForwardStep);
  return text("forward that gathers the keys of ",
              tokens > 1 ? text(tokens, " queries") : "each query", " once for ",
              min_of(tokens * sizes.heads_per_list, sm90::kWideRows), " of a tile's ",
              sm90::kWideRows, " rows");
}

inline std::string portable_gather(const Call& of) {
  const int rows = portable::gather_step(of.problem).rows;
  return text("forward that gathers the keys of each query once for ",
              min_of(SelectionSizes::of(of.problem).heads_per_list, rows), " of a tile's ", rows,
              " rows");
}

inline std::string gathered_rows(const Call& /*call*/) {
  return "forward that gathers the keys of each head, without tensor cores";
}

inline std::string scattered(const Call& of) {
  return of.problem.deterministic ? "that gathers and scatters twice, to be deterministic"
                                  : "that gathers, and scatters dk and dv";
}

inline std::string packed_tiles(const Call& of) {
  const auto tuning = sm90::prefill_tuning(of.problem);
  return in_tiles(tuning.queries(), tuning.keys) + " that hold a group's heads" + small_pages(of);
}

inline std::string packed_and_split(const Call& of) {
  return packed_tiles(of) + "; split-KV where tiles are few";
}

inline std::string portable_prefill(const Call& of) {
  const auto tuning = portable::prefill_tuning(of.problem);
  return in_tiles(tuning.rows(), tuning.keys) +
         " that hold a group's heads; split-KV where tiles are few";
}

inline std::string portable_scan(const Call& of) {
  using enum portable::Precision;
  const portable::Precision precision = portable::precision_of(of.problem);
  std::string answer = text("a scan in chunks of ", portable::kChunk, " tokens");
  if (precision != kBFloat16) answer += precision == kTf32 ? ", in TF32" : ", in fp32";
  const auto has_runs = [](const TensorView& array) {
    return portable::TokenArray::of(array).has_whole_runs;
  };
  if (has_runs(of.problem.q) && has_runs(of.k()) && has_runs(of.v())) return answer;
  return text(answer, "; an array that is not in aligned runs of 8 ",
              precision == kBFloat16 ? kCopied : kByElement);
}

inline std::string describe_chunked_scan(const Call& of) {
  std::string answer = text("a scan in chunks of ", linear::kChunkTokens, " tokens");
  if (of.linear == nullptr || !of.linear->gates_channels()) return answer;
  answer += of.problem.q.dtype == DType::kFloat16
                ? ", each in 7 passes, as float16 has no range for a channel's decay"
                : ", each in up to 7 passes where a channel decays steeply";
  const TensorView& gate = *of.linear->log_gate;
  const bool is_copied = gate.dtype == DType::kFloat64 || !has_aligned_rows(gate);
  return is_copied ? answer + "; log_gate is copied first" : answer;
}

}  // namespace attnkit::gpu
