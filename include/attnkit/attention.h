// Exact softmax attention and its gradients.
//
// Arrays are [batch, seq, heads, dim] with any strides, or [tokens, heads, dim] with cu_seqlens.
// `lse` has the shape of `out` less its last axis, in fp32 (fp64 where the arithmetic is fp64).
// A row that sees no key gets output 0, lse -inf and zero gradients.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "attnkit/context.h"
#include "attnkit/mask.h"
#include "attnkit/tensor.h"

namespace attnkit {

struct AttentionInputs {
  TensorView q, k, v;
};

/// A score is `scale * q.k`, then capped, then shifted by ALiBi, then by the bias.
struct AttentionOptions {
  /// Bottom-right aligned; intersects with `mask`.
  bool causal = false;
  Mask mask{};
  /// Defaults to 1 / sqrt(dim).
  std::optional<double> scale{};
  /// `softcap * tanh(score / softcap)`.
  std::optional<double> softcap{};
  /// [heads] or [batch, heads]; subtracts `slope * |p - j|`.
  OptionalTensor alibi_slopes{};
  /// Broadcasts to [batch, heads, Sq, Sk]; may hold -inf.
  OptionalTensor bias{};
  /// [heads]; one more logit in each row's denominator, with no value.
  OptionalTensor sinks{};
  double dropout_p = 0.0;
  std::uint64_t seed = 0;
  /// One int64 that the kernel adds to `seed`, so that a replayed CUDA graph can draw afresh.
  OptionalTensor seed_offset{};
  /// [sequences + 1] token offsets; `cu_seqlens_k` defaults to `cu_seqlens_q`.
  OptionalTensor cu_seqlens_q{}, cu_seqlens_k{};
  /// Gradients have the same bits on every run.
  bool deterministic = false;
  /// CPU only: fp64 arithmetic and an fp64 `lse` on fp32 arrays.
  bool fp64_arithmetic = false;
  /// Memory that `plan_mask` or `attention` filled for the same shapes, mask and cu_seqlens. When
  /// null, the call makes its own plan.
  const void* mask_plan = nullptr;
};

struct AttentionResults {
  TensorView out;
  /// Optional for `attention`, required by `attention_backward`.
  OptionalTensor lse{};
  /// Optional, and only for the backward to read: the shape of `lse` with a last axis of 2. It
  /// keeps the maximum and the log of the sum apart where scores are so large that `lse` loses the
  /// latter. Without it the backward looks for such rows, and repeats the forward if it finds any.
  OptionalTensor lse_terms{};
  /// Optional: gives `attention` memory, aligned to 64 bytes, for the plan that it makes if the
  /// mask has arrays. As the backward's `mask_plan`, that shows it the mask as the forward saw it.
  std::function<void*(std::size_t bytes)> keep_mask_plan{};
  /// Optional, and like `lse`: each row's largest visible score after the modifiers, sinks aside.
  OptionalTensor max_logit{};
};

struct ResultGradients {
  TensorView d_out;
  OptionalTensor d_lse{};
};

/// Each has the shape and dtype of its input, and is overwritten. If dv is a view of the first
/// columns of dk, those get the sum of both.
struct InputGradients {
  TensorView dq, dk, dv;
  OptionalTensor d_bias{}, d_sinks{};
};

void attention(const AttentionInputs& inputs, const AttentionResults& results,
               const AttentionOptions& options = {}, const Context& context = {});

/// Recomputes the probabilities from the results that `attention` gave under the same options.
void attention_backward(const AttentionInputs& inputs, const AttentionResults& results,
                        const ResultGradients& upstream, const InputGradients& gradients,
                        const AttentionOptions& options = {}, const Context& context = {});

/// The size of the plan for these arguments; 0 when the mask needs none.
std::size_t mask_plan_bytes(const AttentionInputs& inputs, const AttentionOptions& options);

/// Records what the mask's arrays hold now, for any number of forward and backward calls.
/// `plan` is on the device of the queries and aligned to 64 bytes.
void plan_mask(const AttentionInputs& inputs, const AttentionOptions& options, void* plan,
               const Context& context = {});

/// Says which kernel `attention` would take and, if it is not the fastest or there is none, why.
std::string explain(const AttentionInputs& inputs, const AttentionOptions& options = {},
                    const Context& context = {});

}  // namespace attnkit
