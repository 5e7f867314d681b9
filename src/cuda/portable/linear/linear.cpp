#include "cuda/portable/linear/kernels.h"
#include "cuda/portable/tuning.h"

namespace attnkit::gpu::portable {

Precision precision_of(const AttentionProblem& problem) {
  if (problem.q.dtype == DType::kFloat32) return Precision::kFloat32;
  const bool has_whole_runs = problem.qk_dim() % 8 == 0 && problem.v_dim() % 8 == 0;
  return problem.q.dtype == DType::kBFloat16 && has_whole_runs ? Precision::kBFloat16
                                                               : Precision::kTf32;
}

linear::Scanner linear_scanner(const LinearProblem& problem) {
  using enum Precision;
  const AttentionProblem& of = problem.attention;
  const int dim = padded_dim(of.qk_dim());
  const ScanTuning tuning{precision_of(of), problem.gates_channels(), dim,
                          dim == 128 && of.v_dim() > 64 ? 128 : 64};
  return with_constant<kBFloat16, kTf32, kFloat32>(tuning.precision, [&](auto precision) {
    return linear::Scanner{
        .scan = scan_in_chunks<precision()>,
        .gradients = gradients_in_chunks<precision()>,
        .blocks_per_multiprocessor = tuning.blocks_per_multiprocessor(),
        .columns_per_block = tuning.columns,
        .widest_dim = tuning.columns == 128 ? 128 : kWidestScanDim,
        .span = takes_all_pairs(precision(), tuning.gates_channels, dim) ? kPairedSpan : kSweptSpan,
        .sums_heads = true,
        .is_tiled = precision() == kBFloat16};
  });
}

}  // namespace attnkit::gpu::portable
