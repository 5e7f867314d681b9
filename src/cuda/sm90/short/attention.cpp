#include "cuda/sm90/short/kernels.h"

namespace attnkit::gpu::sm90 {
namespace {

void with_instance(const AttentionProblem& problem, auto use) {
  with_constant<DType::kFloat16, DType::kBFloat16>(problem.q.dtype, [&](auto dtype) {
    with_constant<32, 64, 96, 128>(kernel_dims(problem).qk, [&](auto dim) { use(dtype, dim); });
  });
}

TensorMap in_slabs(const TensorView& array, const AttentionProblem& problem) {
  return make_tensor_map(array, problem.packing.has_value(), kSlabRows);
}

}  // namespace

void short_forward(const AttentionProblem& problem, const gpu::ForwardParams& common,
                   const TensorView& out, int limit, Queue& queue) {
  const ShortShape shape = short_shape(problem, limit);
  const auto in_tiles = [&](const TensorView& array) {
    return make_tensor_map(array, problem.packing.has_value(), shape.rows);
  };
  const ShortForwardParams params{common,
                                  in_tiles(problem.q),
                                  in_tiles(problem.k),
                                  in_tiles(problem.v),
                                  in_slabs(out, problem),
                                  shape,
                                  limit,
                                  shape.query_blocks,
                                  problem.heads(),
                                  problem.heads() / problem.kv_heads()};
  with_instance(problem,
                [&](auto dtype, auto dim) { launch_short_forward<dtype(), dim()>(params, queue); });
}

void short_backward(const AttentionProblem& problem, const Workload& workload,
                    const BackwardArrays& arrays, int limit, Queue& queue) {
  const ShortBackwardParams params{.q = in_slabs(problem.q, problem),
                                   .k = in_slabs(problem.k, problem),
                                   .v = in_slabs(problem.v, problem),
                                   .out = in_slabs(arrays.out, problem),
                                   .d_out = in_slabs(arrays.d_out, problem),
                                   .dq = in_slabs(arrays.dq, problem),
                                   .dk = in_slabs(arrays.dk, problem),
                                   .dv = in_slabs(arrays.dv, problem),
                                   .saved = SavedRows::of(arrays),
                                   .workload = workload,
                                   .bundles = problem.heads() / workload.heads_per_work};
  with_instance(problem, [&](auto dtype, auto dim) {
    launch_short_backward<dtype(), dim()>(limit, params, queue);
  });
}

}  // namespace attnkit::gpu::sm90
