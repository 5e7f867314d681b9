// What every tiled forward kernel is told, apart from how it addresses q, k, v and out.
#pragma once

#include "cuda/ops/packing.h"
#include "cuda/schedule/workload.h"
#include "cuda/softmax/row_results.h"

namespace attnkit::gpu {

using Forward = void (*)(const AttentionProblem&, const ForwardArrays&, Queue&);

struct ForwardParams {
  RowResults results;
  TermRows terms;
  bool has_row_results = false;  ///< in either of those
  HeadValues sinks;
  Workload workload;

  /// Checks the packing and plans the mask, but leaves the schedule to `schedule_workload`. `out`
  /// is the array that the kernel writes.
  static ForwardParams of(const AttentionProblem& problem, const ForwardArrays& arrays,
                          const TensorView& out, TileShape shape, Queue& queue) {
    const SequenceTable sequences = prepare_forward(problem, arrays, out, queue);
    return {RowResults::of(arrays), TermRows::of(arrays.lse, arrays.lse_terms, out.dtype),
            arrays.lse || arrays.max_logit || arrays.lse_terms, HeadValues::of(problem.sinks),
            make_workload(problem, sequences, shape, queue, arrays.only_if)};
  }
};

}  // namespace attnkit::gpu
