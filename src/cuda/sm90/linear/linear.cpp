#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

void scan_in_chunks(const Scan& scan, const linear::ScanPlan& plan, Queue& queue) {
  const auto map_of = [&](const TensorView& array, int rows = linear::kChunkTokens) {
    return make_tensor_map(array, plan.pieces.sequences.packed != nullptr, rows);
  };
  const LinearParams params{map_of(scan.q), map_of(scan.k), map_of(scan.v), map_of(scan.out, 16),
                            plan};
  with_constant<DType::kFloat16, DType::kBFloat16>(scan.q.dtype, [&](auto dtype) {
    with_constant<64, 128>(scan.k.shape[3], [&](auto dim) {
      with_constant<64, 128>(scan.v.shape[3], [&](auto v_dim) {
        launch_linear_scan<dtype(), dim(), v_dim()>(params, queue);
      });
    });
  });
}

}  // namespace

linear::Scanner linear_scanner(const AttentionProblem& problem) {
  return {scan_in_chunks,
          linear_tuning(problem.qk_dim(), problem.v_dim()).blocks_per_multiprocessor};
}

}  // namespace attnkit::gpu::sm90
