// The Hopper kernels as host code sees them. CMake generates their instantiations.
#pragma once

#include <cstdint>

#include "cuda/common/decode.h"
#include "cuda/common/queue.h"
#include "cuda/common/rows.h"
#include "cuda/common/statistics.h"
#include "cuda/common/workload.h"
#include "cuda/linear/kernels.h"
#include "cuda/sm90/tensor_map.h"

namespace attnkit::gpu::sm90 {

struct ForwardParams {
  TensorMap q, k, v;
  TensorMap out_map;  ///< `out` again, in tiles of one warp's 16 rows
  Rows out, lse;
  HeadValues sinks;
  Workload workload;
};

/// Which gradients a pass of the backward makes.
enum class Pass : std::uint8_t { kAll, kQueries, kKeys, kValues };

ATTNKIT_HOST_DEVICE constexpr Axis kept_axis(Pass pass) {
  return pass == Pass::kQueries ? Axis::kQueries : Axis::kKeys;
}

/// The fp32 sums that become dq, one tile for each index of the statistics table.
struct QuerySums {
  float* tiles = nullptr;
  int* progress = nullptr;  ///< for each tile; 0 until a share has been written to it
  bool ordered = false;     ///< the shares are added in the order of their keys
};

/// "qk" is the array that makes scores on an axis, and "vo" its partner: q with d_out, k with v.
struct BackwardParams {
  TensorMap kept_qk, kept_vo, passing_qk, passing_vo;
  StatisticsTable statistics;
  QuerySums query_sums;
  Rows dq, dk, dv;
  Workload workload;
};

/// A latent cache's rows are the latents, which are the values, and then the RoPE part.
inline constexpr int kLatentRank = 512, kLatentWidth = kLatentRank + 64;

struct LatentDecodeParams {
  TensorMap cache;
  int run_length;  ///< the rows of one copy; it divides both a tile and a page
  DecodeParams decode;
};

struct LinearParams {
  TensorMap q, k, v;
  TensorMap out;  ///< in tiles of one warp's 16 rows
  linear::ScanPlan plan;
};

/// `kDim` is that of q and k.
template <DType kDType, int kDim, Features kFeatures>
void launch_forward(const ForwardParams& params, Queue& queue);

template <DType kDType, int kDim, Features kFeatures>
void launch_backward(Pass pass, const BackwardParams& params, Queue& queue);

template <DType kDType, int kDim>
void launch_decode(bool fp8, const DecodeParams& params, Queue& queue);

template <DType kDType>
void launch_latent_decode(const LatentDecodeParams& params, Queue& queue);

template <DType kDType, int kDim, int kValueDim>
void launch_linear_scan(const LinearParams& params, Queue& queue);

struct Kernels {
  void (*forward)(const ForwardParams&, Queue&);
  void (*backward)(Pass, const BackwardParams&, Queue&);
  void (*decode)(bool fp8, const DecodeParams&, Queue&);
};

Kernels kernels_for(const AttentionProblem& problem);

}  // namespace attnkit::gpu::sm90
