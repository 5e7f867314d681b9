#include "cuda/sm80/forward.cuh"

namespace attnkit::gpu::sm80 {

void launch_forward(const AttentionProblem& problem, ForwardParams& params, Queue& queue) {
  with_element_and_dim(problem, [&]<class Element, int kDim>() {
    launch_tiles<Forward<Element, forward_tuning(sizeof(Element), kDim)>>(problem, params, queue);
  });
}

}  // namespace attnkit::gpu::sm80
