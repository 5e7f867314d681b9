#include "cuda/portable/attention/backward.cuh"

namespace attnkit::gpu::portable {

void launch_backward(const AttentionProblem& problem, BackwardParams& params, Queue& queue) {
  with_variant(
      problem, variant_for(problem, /*backward=*/true),
      [&]<class Element, int kDim, Features kFeatures>() {
        launch_backward<Element, backward_tuning(sizeof(Element), kDim, kFeatures), kFeatures>(
            problem, params, queue);
      });
}

}  // namespace attnkit::gpu::portable
