// The rotary step of FlashAttention's decoding call. It is not part of the public API.
#pragma once

#include "attnkit/context.h"
#include "attnkit/tensor.h"

namespace attnkit {

struct RotaryInputs {
  /// [batch, tokens, heads, dim]. Each has its own tokens, heads and dtype.
  TensorView q, k;
  /// [positions, pairs]. The columns past 2 * pairs are not turned.
  TensorView cos, sin;
  /// [batch]: the position of each sequence's first token.
  TensorView lengths;
};

struct RotaryOptions {
  /// Pairs neighbouring columns, and not the halves of the turned ones.
  bool interleaved = false;
  /// If false, all of a sequence's queries take the position of its first.
  bool queries_advance = false;
};

/// These are contiguous, and share no memory with the inputs.
struct RotaryResults {
  TensorView q, k;
  /// int64 [batch]: the lengths, with -1 where the step runs off the tables, so that a call on a
  /// cache fails that sequence.
  TensorView lengths;
};

void rotary_step(const RotaryInputs& inputs, const RotaryResults& results,
                 const RotaryOptions& options, const Context& context);

}  // namespace attnkit
