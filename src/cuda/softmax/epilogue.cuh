// The epilogue of every tiled forward:  O /= sum + exp(sink - max),  lse = max + log of that.
#pragma once

#include "cuda/softmax/forward.h"
#include "cuda/softmax/online.cuh"

namespace attnkit::gpu {

/// Writes what a row gives beside its output. `half` says which of the thread's two it is.
ATTNKIT_DEVICE void store_row_results(const RowResults& results, const TermRows& term_rows,
                                      const OnlineSoftmax::Result& result, int half,
                                      const Sequence& sequence, int row, int head) {
  const RowValues values = half == 0 ? result.rows[0] : result.rows[1];
  results.store(values, sequence, row, head);
  if (fabsf(values.lse) < term_rows.huge) return;
  if (auto* to = term_rows.rows.at<float>(sequence, Axis::kQueries, row, head)) {
    const LseTerms<float> terms = half == 0 ? result.terms[0] : result.terms[1];
    to[0] = terms.max;
    to[term_rows.term_stride] = terms.rest;
  }
}

/// For the 16 queries from `first_row` on, as far as the sequence has them. `store_out()` writes
/// the finished `out`.
template <Features kFeatures, int kColumns, class StoreOut>
ATTNKIT_DEVICE void forward_epilogue(Accumulator<kColumns>& out, const OnlineSoftmax& softmax,
                                     const ForwardParams& params, const Work& work, int first_row,
                                     StoreOut store_out) {
  const float sink = params.sinks.data != nullptr ? params.sinks[work.head] : -kInfinity;
  auto result = softmax.finish({sink, sink});
  if constexpr (has_any(kFeatures, Features::kDropout)) {
    for (float& factor : result.normaliser.of) factor *= params.workload.modifiers.dropout_rescale;
  }
  out *= result.normaliser;
  store_out();
  if (!params.has_row_results) return;

  // The tensor cores wait for this, so two of a row's lanes take a row each.
  const int half = lane_index() % kLanesPerRow, row = first_row + thread_row() + 8 * half;
  if (half > 1) return;
  store_row_results(params.results, params.terms, result, half, work.sequence, row, work.head);
}

}  // namespace attnkit::gpu
