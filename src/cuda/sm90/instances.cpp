// Picks the instantiations for a problem's dtype and head dims.
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

template <std::size_t... kAt>
void with_dims(HeadDims dims, std::index_sequence<kAt...> /*all*/, auto use) {
  with_constant<kHeadDims[kAt]...>(dims, use);
}

}  // namespace

Kernels kernels_for(const AttentionProblem& problem) {
  return with_constant<DType::kFloat16, DType::kBFloat16>(problem.q.dtype, [&](auto dtype) {
    Kernels kernels{};
    with_dims(kernel_dims(problem), std::make_index_sequence<kHeadDims.size()>(), [&](auto dims) {
      kernels.forward = launch_forward<dtype(), dims()>;
      kernels.backward = launch_backward<dtype(), dims()>;
    });
    with_constant<64, 128, 192, 256>(cache_dim(problem), [&](auto dim) {
      kernels.decode = launch_decode<dtype(), decode_dim(dim())>;
      kernels.prefill = problem.k.dtype == DType::kFloat8E4M3
                            ? launch_prefill<dtype(), prefill_dim(dim(), true), true>
                            : launch_prefill<dtype(), dim(), false>;
    });
    return kernels;
  });
}

}  // namespace attnkit::gpu::sm90
