#include "cuda/softmax/forward.h"

#include "cuda/ops/packing.h"

namespace attnkit::gpu {

ForwardParams ForwardParams::of(const AttentionProblem& problem, const ForwardArrays& arrays,
                                const TensorView& out, TileShape shape, Queue& queue) {
  const SequenceTable sequences = prepare_forward(problem, arrays, out, queue);
  return {RowResults::of(arrays), TermRows::of(arrays.lse, arrays.lse_terms, out.dtype),
          HeadValues::of(problem.sinks),
          make_workload(problem, sequences, shape, queue, arrays.only_if)};
}

}  // namespace attnkit::gpu
