#include "cuda/sm80/backward.cuh"

namespace attnkit::gpu::sm80 {

void launch_backward(const AttentionProblem& problem, BackwardParams& params, Queue& queue) {
  with_element_and_dim(problem, [&]<class Element, int kDim>() {
    launch_backward<Element, backward_tuning(sizeof(Element), kDim)>(problem, params, queue);
  });
}

}  // namespace attnkit::gpu::sm80
