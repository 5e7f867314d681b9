#include "cuda/attention.h"

#include <utility>

#include "cuda/dispatch.h"
#include "cuda/ops/arrays.h"
#include "cuda/softmax/backward.h"

namespace attnkit::gpu {

void run_backward(const AttentionProblem& problem, const BackwardArrays& given, Queue& queue) {
  const Kernel& kernel = Dispatch::of<Backward>({problem}, queue.info()).choose();
  const Dispatch forwards = Dispatch::of<Forward>({problem}, queue.info());
  if (problem.q.elements() == 0 || problem.sequences() == 0) return clear_gradients(given, queue);
  BackwardArrays arrays = given;
  // The terms of the regular keys alone would give those all of a huge row's weight.
  if (!problem.regular_keys_only) {
    arrays.lse_rounds_otherwise = forwards.best().name != kernel.name;
    if (!arrays.lse_terms || arrays.lse_rounds_otherwise) {
      const auto forward = std::get<Forward>(forwards.named(kernel.name).launch);
      arrays.lse_terms = recover_lse_terms(forward, problem, arrays, queue);
    }
  }

  // Latent attention saves memory by passing k as dk, and v as dv.
  AttentionProblem used = problem;
  if (arrays.dk.data == problem.k.data && problem.k.elements() > 0 && !kernel.can_overwrite_keys) {
    for (TensorView* array : {&used.k, &used.v}) {
      const TensorView original = std::exchange(*array, queue.scratch_like(*array, array->dtype));
      copy_or_sum(*array, original, queue);
    }
  }
  const bool adds_afterwards = given.adds_dv_to_dk() && !kernel.gathers();
  if (adds_afterwards) arrays.dv = queue.scratch_like(given.dv, given.dv.dtype);
  std::get<Backward>(kernel.launch)(used, arrays, queue);
  if (adds_afterwards) add_to(given.dv, arrays.dv, queue);
}

}  // namespace attnkit::gpu
