#include "cuda/sm90/attention.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

template <DType kDType>
auto launcher_for(const Scan& scan) {
  const bool wide_values = scan.v.shape[3] == 128;
  if (scan.k.shape[3] == 64) {
    return wide_values ? launch_linear_scan<kDType, 64, 128> : launch_linear_scan<kDType, 64, 64>;
  }
  return wide_values ? launch_linear_scan<kDType, 128, 128> : launch_linear_scan<kDType, 128, 64>;
}

void scan_in_chunks(const Scan& scan, const linear::ScanPlan& plan, Queue& queue) {
  const auto map_of = [&](const TensorView& array, int rows = linear::kChunkTokens) {
    return make_tensor_map(array, plan.pieces.sequences.packed != nullptr, rows);
  };
  const auto launch = scan.q.dtype == DType::kFloat16 ? launcher_for<DType::kFloat16>(scan)
                                                      : launcher_for<DType::kBFloat16>(scan);
  launch({map_of(scan.q), map_of(scan.k), map_of(scan.v), map_of(scan.out, 16), plan}, queue);
}

}  // namespace

linear::Scanner linear_scanner(const AttentionProblem& problem) {
  return {scan_in_chunks,
          linear_tuning(problem.qk_dim(), problem.v_dim()).blocks_per_multiprocessor};
}

}  // namespace attnkit::gpu::sm90
