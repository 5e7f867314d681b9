#include "core/describe.h"

#include <algorithm>
#include <cmath>

#include "core/layout.h"

namespace attnkit {
namespace {

Packing describe_packing(const AttentionOptions& options, const Argument& q) {
  const Argument of_q = offsets_beside(q, "cu_seqlens_q", *options.cu_seqlens_q);
  const Argument of_k =
      offsets_beside(q, "cu_seqlens_k", options.cu_seqlens_k.value_or(of_q.view()));
  expect_same("length", 1, of_k, of_q);
  return {of_q.view(), of_k.view()};
}

void describe_scores(const AttentionOptions& options, const Argument& q,
                     AttentionProblem& problem) {
  problem.scale = options.scale.value_or(1.0 / std::sqrt(problem.qk_dim()));
  if (!std::isfinite(problem.scale)) refuse("scale", "a finite number", text(problem.scale));
  if (options.softcap) {
    problem.softcap = *options.softcap;
    if (!std::isfinite(problem.softcap) || problem.softcap <= 0.0) {
      refuse("softcap", "a positive, finite number", text(problem.softcap));
    }
    // No score would feel a larger cap, and fp32 could not hold its inverse.
    constexpr double kLargestCap = 1e30;
    if (q.view().dtype != DType::kFloat64) problem.softcap = std::min(problem.softcap, kLargestCap);
  }
  if (options.alibi_slopes) {
    problem.alibi_slopes =
        floats_beside(q, "alibi_slopes", *options.alibi_slopes)
            .broadcast_to({problem.sequences(), problem.heads()}, "[batch, heads]");
  }
  if (options.bias) {
    problem.bias =
        describe_score_grid(floats_beside(q, "bias", *options.bias), {1, 1}, Keys::kGiven, problem);
  }
  if (options.sinks) {
    const Argument sinks = floats_beside(q, "sinks", *options.sinks);
    if (sinks.view().rank != 1 || sinks.view().shape[0] != problem.heads()) {
      sinks.refuse_shape(text("shape [heads] = [", problem.heads(), "]"));
    }
    problem.sinks = sinks.broadcast_to({problem.heads()}, "[heads]");
  }
}

Dropout describe_dropout(const AttentionOptions& options, const Argument& q) {
  const bool in_range = options.dropout_p >= 0.0 && options.dropout_p < 1.0;
  if (!in_range) refuse("dropout_p", "a probability in [0, 1)", text(options.dropout_p));
  Dropout dropout{options.dropout_p, options.seed};
  if (options.seed_offset) {
    const Argument offset("seed_offset", *options.seed_offset);
    offset.expect_dtype(DType::kInt64);
    offset.expect_device_of(q);
    if (offset.view().elements() != 1) offset.refuse_shape("one element");
    dropout.seed_offset = static_cast<const std::int64_t*>(offset.view().data);
  }
  return dropout;
}

}  // namespace

TensorView describe_score_grid(const Argument& grid, MaskExtent block, Keys keys,
                               AttentionProblem& problem) {
  std::int64_t rows = ceil_div(std::int64_t{problem.q_len()}, block.rows);
  std::int64_t columns = ceil_div(std::int64_t{problem.k_len()}, block.keys);
  const TensorView padded = with_rank(grid.view(), 4);
  if (problem.packing || keys == Keys::kCached) columns = padded.shape[3];
  if (problem.packing) {
    const auto limit = [&](int& length, std::int64_t blocks, std::int64_t block_size) {
      if (blocks == 1) return;
      const std::int64_t covered = std::min<std::int64_t>(blocks, kMaxLength) * block_size;
      length = static_cast<int>(std::min<std::int64_t>(length, covered));
    };
    rows = padded.shape[2];
    limit(problem.packing->max_q_len, rows, block.rows);
    limit(problem.packing->max_k_len, columns, block.keys);
  }
  return grid.broadcast_to({problem.sequences(), problem.heads(), rows, columns},
                           block == MaskExtent{1, 1} ? "[batch, heads, queries, keys]"
                                                     : "[batch, heads, query blocks, key blocks]");
}

AttentionProblem describe(const AttentionInputs& inputs, const AttentionOptions& options) {
  const Argument q("q", inputs.q), k("k", inputs.k), v("v", inputs.v);
  const bool packed = is_packed(options);
  q.expect_floats();
  for (const Argument* array : {&q, &k, &v}) expect_tokens(*array, q, packed);
  expect_heads_and_keys_agree(q, k, v);
  return describe_options(inputs, options, Keys::kGiven);
}

AttentionProblem describe_options(const AttentionInputs& inputs, const AttentionOptions& options,
                                  Keys keys) {
  const Argument q("q", inputs.q);
  AttentionProblem problem;
  problem.q = with_rank(inputs.q, 4);
  problem.k = with_rank(inputs.k, 4);
  problem.v = with_rank(inputs.v, 4);
  if (options.cu_seqlens_q) problem.packing = describe_packing(options, q);
  describe_mask(options.mask, options.causal, keys, problem);
  describe_scores(options, q, problem);
  problem.dropout = describe_dropout(options, q);
  problem.mask_plan = {const_cast<void*>(options.mask_plan), options.mask_plan != nullptr};
  problem.deterministic = options.deterministic;
  problem.fp64_arithmetic = options.fp64_arithmetic || inputs.q.dtype == DType::kFloat64;
  if (options.fp64_arithmetic && size_of(inputs.q.dtype) < 4) {
    refuse<TypeError>("q", "dtype float32 or float64 with fp64_arithmetic", text(inputs.q.dtype));
  }
  return problem;
}

}  // namespace attnkit
