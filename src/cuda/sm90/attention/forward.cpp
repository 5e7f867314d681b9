#include <limits>

#include "cuda/ops/arrays.h"
#include "cuda/ops/packing.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  if (arrays.out.elements() == 0) return;
  const ForwardTuning tuning = forward_tuning(kernel_dim(problem), features_of(problem));
  const auto map_of = [&](const TensorView& input, int tile_rows) {
    return make_tensor_map(readable(input, queue), problem.packing.has_value(), tile_rows);
  };

  const TensorView out = writable(arrays.out, queue);
  const float no_lse = -std::numeric_limits<float>::infinity();
  const SequenceTable sequences =
      prepare_sequences(problem, {{out}, {arrays.lse, Axis::kQueries, no_lse}}, queue);
  ForwardParams params{
      .q = map_of(problem.q, tuning.queries()),
      .k = map_of(problem.k, tuning.keys),
      .v = map_of(problem.v, tuning.keys),
      .out_map = map_of(out, 16),
      .out = Rows::of(out),
      .lse = LseRows::of(arrays),
      .sinks = HeadValues::of(problem.sinks),
      .workload = make_workload(problem, sequences, {tuning.queries(), tuning.keys}, queue,
                                arrays.only_if)};
  schedule_workload(params.workload, problem,
                    {.kept = Axis::kQueries, .kept_rows = tuning.queries(), .may_overhang = true},
                    queue);
  kernels_for(problem).forward(params, queue);
  deliver(arrays.out, out, queue);
}

}  // namespace attnkit::gpu::sm90
