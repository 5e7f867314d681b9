// The indexer of sparse attention, which picks each query's keys for `Mask::selected`.
#pragma once

#include <cstdint>
#include <string>

#include "attnkit/context.h"
#include "attnkit/tensor.h"

namespace attnkit {

/// With cu_seqlens, arrays have one axis of tokens in place of [batch, seq].
struct TopKeysInputs {
  TensorView q;        ///< [batch, Sq, heads, dim]
  TensorView k;        ///< [batch, Sk, dim]
  TensorView weights;  ///< [batch, Sq, heads], of any floating-point dtype
};

/// These mean what they do in AttentionOptions.
struct TopKeysOptions {
  bool causal = true;
  OptionalTensor cu_seqlens_q{}, cu_seqlens_k{};
};

/// Finds each query's `count` visible keys of highest `sum_h weights[h] * relu(q[h] . key)`.
/// Among equal scores the lower key wins, and NaN is the highest score.
///
/// `out` is int32 [batch, 1, Sq, count], or [1, tokens, count] with cu_seqlens. A row gets its keys
/// in ascending order, counted from the start of their sequence, and then -1.
void top_keys(const TopKeysInputs& inputs, std::int64_t count, const TensorView& out,
              const TopKeysOptions& options = {}, const Context& context = {});

/// Says which kernel `top_keys` would take.
std::string explain_top_keys(const TopKeysInputs& inputs, std::int64_t count,
                             const TopKeysOptions& options = {}, const Context& context = {});

}  // namespace attnkit
