// The end of a work of the forward: its rows' results, and where their output goes.
#pragma once

#include "cuda/decode/rows.cuh"
#include "cuda/gather/gather.h"
#include "cuda/gather/work_row.cuh"
#include "cuda/softmax/epilogue.cuh"

namespace attnkit::gpu {

/// For the thread's rows, `row` and the one 8 below. `work_row(row)` gives a `WorkRow`.
template <class Element, class WorkRowAt>
ATTNKIT_DEVICE OutputRows<Element> conclude_work(const GatherParams& params, const ListWork& work,
                                                 const OnlineSoftmax& softmax, int row,
                                                 WorkRowAt work_row) {
  const bool whole = params.lists.parts == 1;
  const WorkRow rows[2] = {work_row(row), work_row(row + 8)};
  const auto sink = [&](const WorkRow& at) {
    const bool has_one = whole && params.sinks.data != nullptr && at.exists();
    return has_one ? params.sinks[at.head()] : -kInfinity;
  };
  OnlineSoftmax::Result result = softmax.finish({sink(rows[0]), sink(rows[1])});
  if (work.faulty) result = {{NAN, NAN}, {}, {{NAN, NAN}, {NAN, NAN}}};
  for (float& factor : result.normaliser.of) factor *= params.v_scale[work.kv_head];

  const int half = lane_index() % kLanesPerRow;
  if (const WorkRow own = work_row(row + 8 * half); half < 2 && own.exists()) {
    if (whole) {
      store_row_results(params.results, params.terms, result, half, work.sequence, own.token(),
                        own.head());
    } else {
      // The merge compares logits.
      const auto [max, rest] = half == 0 ? result.terms[0] : result.terms[1];
      params.partials.lse[params.partial_row(work, own.head_in_work())] = {
          max * softmax.scale().of[0], rest};
    }
  }
  const PartialResults& partials = params.partials;
  const auto row_at = [&](const WorkRow& at) -> void* {
    if (whole || !at.exists()) return at.in<Element>(params.out);
    return partials.out + params.partial_row(work, at.head_in_work()) * partials.width;
  };
  return {result.normaliser,
          {row_at(rows[0]), row_at(rows[1])},
          whole ? params.out.columns : partials.width,
          whole};
}

}  // namespace attnkit::gpu
