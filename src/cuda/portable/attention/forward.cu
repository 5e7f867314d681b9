#include "cuda/portable/attention/forward.cuh"

namespace attnkit::gpu::portable {

void launch_forward(const AttentionProblem& problem, ForwardParams& params, Queue& queue) {
  with_variant(problem, variant_for(problem, /*backward=*/false),
               [&]<class Element, int kDim, Features kFeatures>() {
                 using Kernel =
                     Forward<Element, forward_tuning(sizeof(Element), kDim, kFeatures), kFeatures>;
                 launch_tiles<Kernel>(problem, params, Kernel::kTiling, queue);
               });
}

}  // namespace attnkit::gpu::portable
