// What every tiled forward kernel is told, apart from how it addresses q, k, v and out.
#pragma once

#include "cuda/schedule/workload.h"
#include "cuda/softmax/row_results.h"

namespace attnkit::gpu {

using Forward = void (*)(const AttentionProblem&, const ForwardArrays&, Queue&);

struct ForwardParams {
  RowResults results;
  TermRows terms;
  HeadValues sinks;
  Workload workload;

  /// Checks the packing and plans the mask, but leaves the schedule to `schedule_workload`. `out`
  /// is the array that the kernel writes.
  static ForwardParams of(const AttentionProblem& problem, const ForwardArrays& arrays,
                          const TensorView& out, TileShape shape, Queue& queue);
};

}  // namespace attnkit::gpu
