// Picks the instantiations for a problem's dtype, head dim and features.
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

template <DType kDType, int kDim, Features kFeatures>
Kernels kernels_for() {
  return {launch_forward<kDType, kDim, kFeatures>, launch_backward<kDType, kDim, kFeatures>,
          launch_decode<kDType, decode_dim(kDim)>};
}

template <DType kDType, int kDim>
Kernels kernels_for(Features features) {
  if (features == Features::kPlain) return kernels_for<kDType, kDim, Features::kPlain>();
  if (features == Features::kMasked) return kernels_for<kDType, kDim, Features::kMasked>();
  return kernels_for<kDType, kDim, Features::kModified>();
}

template <DType kDType>
Kernels kernels_for(int dim, Features features) {
  if (dim == 64) return kernels_for<kDType, 64>(features);
  if (dim == 192) return kernels_for<kDType, 192>(features);
  return dim == 128 ? kernels_for<kDType, 128>(features) : kernels_for<kDType, 256>(features);
}

}  // namespace

Kernels kernels_for(const AttentionProblem& problem) {
  return problem.q.dtype == DType::kFloat16
             ? kernels_for<DType::kFloat16>(kernel_dim(problem), features_of(problem))
             : kernels_for<DType::kBFloat16>(kernel_dim(problem), features_of(problem));
}

}  // namespace attnkit::gpu::sm90
