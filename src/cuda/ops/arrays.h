// Copies between layouts and dtypes, for the arrays that a kernel cannot use where they are.
#pragma once

#include <cstdint>
#include <vector>

#include "attnkit/tensor.h"
#include "core/attention/problem.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu {

/// Whether each row is contiguous and starts on a 16-byte boundary, as TMA and vector accesses
/// need.
bool has_aligned_rows(const TensorView& array);

/// Copies floating-point `from` into `to`, of the same rank. Where `from` is a multiple of `to`
/// along an axis, neighbours are summed, in fp32 and in a fixed order.
void copy_or_sum(const TensorView& to, TensorView from, Queue& queue);

/// `to += from`, for arrays of one shape.
void add_to(const TensorView& to, const TensorView& from, Queue& queue);

void fill(const TensorView& array, float value, Queue& queue);

/// `input` itself if it has aligned rows, or else a copy that has.
TensorView readable(const TensorView& input, Queue& queue);

/// The same for q, k and v.
inline AttentionProblem with_readable_inputs(AttentionProblem problem, Queue& queue) {
  for (TensorView* input : {&problem.q, &problem.k, &problem.v}) *input = readable(*input, queue);
  return problem;
}

/// `output` itself if it has aligned rows, or else scratch memory to pass to `deliver`.
TensorView writable(const TensorView& output, Queue& queue);

/// Moves a result into the caller's array, unless it was written there.
void deliver(const TensorView& output, const TensorView& written, Queue& queue);

/// The values of an index array in row-major order. Waits for the stream.
std::vector<std::int64_t> indices_on_host(const TensorView& indices, Queue& queue);

}  // namespace attnkit::gpu
