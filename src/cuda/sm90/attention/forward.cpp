#include "cuda/ops/arrays.h"
#include "cuda/sm90/short/kernels.h"

namespace attnkit::gpu::sm90 {

namespace {

void tiled_forward(const AttentionProblem& problem, const gpu::ForwardParams& common,
                   const TensorView& out, ForwardTuning tuning, Queue& queue) {
  const bool packed = problem.packing.has_value();
  ForwardParams params{common,
                       make_tensor_map(problem.q, packed, tuning.queries()),
                       make_tensor_map(problem.k, packed, tuning.keys),
                       make_tensor_map(problem.v, packed, tuning.keys),
                       bias_map(problem, tuning.queries(), queue),
                       make_tensor_map(out, packed, kSlabRows),
                       Rows::of(out)};
  schedule_workload(params.workload, problem,
                    {.kept = Axis::kQueries, .kept_rows = tuning.queries(), .may_overhang = true},
                    queue);
  kernels_for(problem).forward(params, queue);
}

}  // namespace

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  const AttentionProblem aligned = with_readable_inputs(problem, queue);
  const ForwardTuning tuning = forward_tuning(kernel_dims(aligned), variant_for(aligned));
  const TensorView out = writable(arrays.out, queue);
  auto common =
      gpu::ForwardParams::of(aligned, arrays, out, {tuning.queries(), tuning.keys}, queue);
  common.workload.modifiers.unit = unit_of(aligned);

  const int limit = short_limit(aligned, /*backward=*/false);
  if (limit > 0) {
    short_forward(aligned, common, out, limit, queue);
    common.workload.sequences.short_limit = limit;
  }
  if (limit == 0 || aligned.packing) tiled_forward(aligned, common, out, tuning, queue);
  deliver(arrays.out, out, queue);
}

}  // namespace attnkit::gpu::sm90
