// Picks the instantiations for a problem's dtype, head dim and features.
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {

Kernels kernels_for(const AttentionProblem& problem) {
  using enum Features;
  return with_constant<DType::kFloat16, DType::kBFloat16>(problem.q.dtype, [&](auto dtype) {
    return with_constant<64, 128, 192, 256>(kernel_dim(problem), [&](auto dim) {
      return with_constant<kPlain, kMasked, kModified>(features_of(problem), [&](auto features) {
        return Kernels{launch_forward<dtype(), dim(), features()>,
                       launch_backward<dtype(), dim(), features()>,
                       launch_decode<dtype(), decode_dim(dim())>,
                       problem.k.dtype == DType::kFloat8E4M3
                           ? launch_prefill<dtype(), prefill_dim(dim(), true), true>
                           : launch_prefill<dtype(), dim(), false>};
      });
    });
  });
}

}  // namespace attnkit::gpu::sm90
