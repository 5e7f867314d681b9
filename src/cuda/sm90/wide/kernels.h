// The Hopper kernels for head dims above 256 as host code sees them.
#pragma once

#include "cuda/sm90/kernels.h"
#include "cuda/sm90/wide/tuning.h"

namespace attnkit::gpu::sm90 {

/// TMA loads its tiles, but for those that hold keys which nobody sees.
struct WideArray {
  TensorMap map;
  Rows rows;
};

/// Of the forward or of a pass of the backward. Each axis has q and d_out, or k and v.
struct WideParams : gpu::ForwardParams {
  WideArray kept[2], passing[2];
  Rows out;
  StatisticsTable statistics;
};

struct WideDecodeParams {
  TensorMap maps[2]{};  ///< of k and v
  int run_length = 0;   ///< see `run_length_for`
  int sharers = 1;      ///< the blocks of a cluster, which load each tile together
  bool plain = false;   ///< whether the schedule is
  bool fp8 = false;
  bool is_bound_by_arithmetic = false;
  DecodeParams decode;
};

template <DType kDType, Dims kDims, Features kFeatures>
void launch_wide_forward(const WideParams& params, Queue& queue);

template <DType kDType, Dims kDims, Features kFeatures>
void launch_wide_backward(Pass pass, const WideParams& params, Queue& queue);

/// `kGathered` is for a mask, an fp8 cache or small pages.
template <DType kDType, Dims kDims, bool kGathered>
void launch_wide_decode(const WideDecodeParams& params, Queue& queue);

void wide_forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void wide_backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);
DecodePlanning plan_wide_decode(const AttentionProblem& problem, Queue& queue);

/// Calls `use(dtype, dims)` with constants.
template <Dims... kChoices, class Use>
void with_dims(DType dtype, Dims dims, Use use) {
  with_constant<DType::kFloat16, DType::kBFloat16>(dtype, [&](auto constant) {
    with_constant<kChoices...>(dims, [&](auto chosen) { use(constant, chosen); });
  });
}

}  // namespace attnkit::gpu::sm90
