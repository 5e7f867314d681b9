#include "cuda/sm80/forward.cuh"

namespace attnkit::gpu::sm80 {

void launch_forward(const AttentionProblem& problem, ForwardParams& params, Queue& queue) {
  with_variant(problem, [&]<class Element, int kDim, Features kFeatures>() {
    launch_tiles<Forward<Element, forward_tuning(sizeof(Element), kDim), kFeatures>>(problem,
                                                                                     params, queue);
  });
}

}  // namespace attnkit::gpu::sm80
