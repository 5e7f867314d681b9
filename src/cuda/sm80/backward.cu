#include "cuda/sm80/backward.cuh"

namespace attnkit::gpu::sm80 {

void launch_backward(const AttentionProblem& problem, BackwardParams& params, Queue& queue) {
  with_variant(problem, [&]<class Element, int kDim, Features kFeatures>() {
    launch_backward<Element, backward_tuning(sizeof(Element), kDim), kFeatures>(problem, params,
                                                                                queue);
  });
}

}  // namespace attnkit::gpu::sm80
