// What each precision's source file instantiates.
#pragma once

#include "cuda/portable/linear/pair_gradients.cuh"
#include "cuda/portable/linear/scan.cuh"
#include "cuda/portable/linear/sweep_gradients.cuh"

namespace attnkit::gpu::portable {

template <Precision kPrecision>
void scan_in_chunks(const linear::Scan& scan, const linear::ScanPlan& plan, Queue& queue) {
  const ScanParams params{plan, TokenArray::of(scan.q), TokenArray::of(scan.k),
                          TokenArray::of(scan.v), TokenArray::of(scan.out)};
  const auto launch = [&]<ScanTuning kTuning>() {
    queue.launch(scan_kernel<Scan<kTuning>>,
                 {plan.blocks(), Scan<kTuning>::kThreads, shared_bytes<ScanStage<kTuning>>()},
                 params);
  };
  with_constant<false, true>(plan.rule.gates_channels, [&](auto gates) {
    constexpr bool kChannels = decltype(gates)::value;
    if (plan.block_columns == 128) {
      return launch.template operator()<ScanTuning{kPrecision, kChannels, 128, 128}>();
    }
    with_constant<64, 128, kWidestScanDim>(padded_dim(plan.dim), [&](auto dim) {
      launch.template operator()<ScanTuning{kPrecision, kChannels, decltype(dim)::value, 64}>();
    });
  });
}

template <Precision kPrecision>
void gradients_in_chunks(const linear::GradientArrays& arrays, const linear::GradientPlan& plan,
                         Queue& queue) {
  with_constant<false, true>(plan.rule.gates_channels, [&](auto gates) {
    with_constant<64, 128, kWidestScanDim>(padded_dim(plan.dim), [&](auto dim) {
      constexpr bool kChannels = decltype(gates)::value;
      constexpr int kDim = decltype(dim)::value;
      if constexpr (takes_all_pairs(kPrecision, kChannels, kDim)) {
        using Kernel = PairGradients<kDim>;
        launch_spans<Kernel>(SpanParams::of(arrays, plan), resident_spans<Kernel>(plan, queue),
                             queue);
      } else {
        constexpr int kColumns = kPrecision == Precision::kBFloat16 && kDim == 128 ? 128 : 64;
        launch_sweeps<SweepTuning{kPrecision, kChannels, kDim, kColumns}>(arrays, plan, queue);
      }
    });
  });
}

}  // namespace attnkit::gpu::portable
