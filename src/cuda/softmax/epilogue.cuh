// The epilogue of every tiled forward:  O /= sum + exp(sink - max),  lse = max + log of that.
#pragma once

#include "cuda/softmax/forward.h"
#include "cuda/softmax/online.cuh"

namespace attnkit::gpu {

/// For the 16 queries from `first_row` on, as far as the sequence has them. `store_out()` writes
/// the finished `out`.
template <Features kFeatures, int kColumns, class StoreOut>
ATTNKIT_DEVICE void forward_epilogue(Accumulator<kColumns>& out, const OnlineSoftmax& softmax,
                                     const ForwardParams& params, const Work& work, int first_row,
                                     StoreOut store_out) {
  const float sink = params.sinks.data != nullptr ? params.sinks[work.head] : -kInfinity;
  auto result = softmax.finish({sink, sink});
  if constexpr (kFeatures == Features::kModified) {
    for (float& factor : result.normaliser.of) factor *= params.workload.modifiers.dropout_rescale;
  }
  out *= result.normaliser;
  store_out();

  if (thread_column() != 0) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + thread_row() + 8 * half;
    params.results.store(result.rows[half], work.sequence, row, work.head);
    if (fabsf(result.rows[half].lse) < params.terms.huge) continue;
    if (auto* to = params.terms.rows.at<float>(work.sequence, Axis::kQueries, row, work.head)) {
      to[0] = result.terms[half].max;
      to[params.terms.term_stride] = result.terms[half].rest;
    }
  }
}

}  // namespace attnkit::gpu
