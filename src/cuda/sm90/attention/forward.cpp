#include "cuda/ops/arrays.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  const ForwardTuning tuning = forward_tuning(kernel_dim(problem), features_of(problem));
  const auto map_of = [&](const TensorView& input, int tile_rows) {
    return make_tensor_map(readable(input, queue), problem.packing.has_value(), tile_rows);
  };

  const TensorView out = writable(arrays.out, queue);
  ForwardParams params{
      ForwardParams::of(problem, arrays, out, {tuning.queries(), tuning.keys}, queue),
      map_of(problem.q, tuning.queries()),
      map_of(problem.k, tuning.keys),
      map_of(problem.v, tuning.keys),
      map_of(out, 16),
      Rows::of(out)};
  schedule_workload(params.workload, problem,
                    {.kept = Axis::kQueries, .kept_rows = tuning.queries(), .may_overhang = true},
                    queue);
  kernels_for(problem).forward(params, queue);
  deliver(arrays.out, out, queue);
}

}  // namespace attnkit::gpu::sm90
