// The Hopper kernels as host code sees them. CMake generates their instantiations.
#pragma once

#include <cstdint>
#include <functional>

#include "cuda/decode/decode.h"
#include "cuda/linear/kernels.h"
#include "cuda/runtime/queue.h"
#include "cuda/schedule/relay.h"
#include "cuda/sm90/tile/tensor_map.h"
#include "cuda/sm90/tuning.h"
#include "cuda/softmax/bias_sums.h"
#include "cuda/softmax/forward.h"
#include "cuda/softmax/statistics.h"

namespace attnkit::gpu::sm90 {

struct ForwardParams : gpu::ForwardParams {
  TensorMap q, k, v, bias;
  TensorMap out_map;  ///< `out` again, in tiles of one warp's 16 rows
  Rows out;
};

ATTNKIT_HOST_DEVICE constexpr Axis kept_axis(Pass pass) {
  return pass == Pass::kQueries ? Axis::kQueries : Axis::kKeys;
}

/// How far the sum of a tile of queries is. It starts as zeros.
struct alignas(16) TileSum {
  int progress;  ///< 0 until a share has been written
  int is_rounded;
  int reports;  ///< in a line's first tile, of the works that have made all their shares
};

/// The fp32 sums that become dq. They are padded only to whole slabs, which are a warp's 16 rows.
struct QuerySums {
  float* values = nullptr;
  TileSlots slabs;
  TileSum* tiles = nullptr;  ///< for each index of the statistics table
  bool ordered = false;      ///< the shares are added in the order of their keys
  /// A work rounds the queries of the one so many numbers before it. With 0 it rounds none.
  int rounding_lag = 0;

  [[nodiscard]] ATTNKIT_HOST_DEVICE int slab_of(const Sequence& sequence, int head, int row) const {
    return head * slabs.count + slabs.first_of(sequence) + row / kSlabRows;
  }
};

/// "qk" is the array that makes scores on an axis, and "vo" its partner: q with d_out, k with v.
struct BackwardParams {
  TensorMap kept_qk, kept_vo, passing_qk, passing_vo, bias;
  StatisticsTable statistics;
  QuerySums query_sums;
  Rows dq, dk, dv;
  Workload workload;

  /// The first of the tiles to which a work adds. Its sequence must have queries.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int line_of(const Work& work) const {
    return statistics.index_of(work.sequence, workload.first_head(work), 0);
  }
};

/// Two consumers keep 64 queries each.
using TiledBiasSums = BiasSums<128>;

struct BiasGradientParams {
  struct Product {
    TensorMap of_queries, of_keys;
    int depth;
  };

  Product products[2];  ///< S and dP
  StatisticsTable statistics;
  Workload workload;
  TiledBiasSums plan;
  ScoreArray sums;  ///< fp32, or of the dtype of the queries
  int blocks;
};

struct PrefillParams {
  TensorMap k{}, v{};
  int run_length = 0;  ///< see `run_length_for`
  bool modified = false;
  PrefillSchedule schedule;
  DecodeParams decode;
};

/// The tiles of linear attention and of the delta rule all have 64 rows.
struct ScanParams {
  TensorMap q, k, v, out;
  TensorMap gates;  ///< if each channel has its own
  linear::ScanPlan plan;
  Relay relay;
};

/// Two multiprocessors share an instruction cache. As a cluster, they always run the same scan.
inline int scan_cluster(const linear::ScanPlan& plan) { return plan.side_by_side > 1 ? 2 : 1; }

struct SpanParams {
  TensorMap q, k, d_out, residuals, dv, states, d_states, dq, dk;
  TensorMap gates, d_gates;  ///< if each channel has its own
  linear::GradientPlan plan;
  int* next_span;  ///< a counter at 0
};

template <DType kDType, HeadDims kDims>
void launch_forward(const ForwardParams& params, Queue& queue);

/// Gives a pass its parameters, just before its launch.
using PassPlanner = std::function<const BackwardParams&(Axis kept)>;

template <DType kDType, HeadDims kDims>
void launch_backward(Features features, const PassPlanner& plan, Queue& queue);

template <DType kDType>
void launch_bias_gradient(const BiasGradientParams& params, Queue& queue);

template <DType kDType, int kDim>
void launch_decode(bool fp8, const DecodeParams& params, Queue& queue);

template <DType kDType, int kDim, bool kFp8>
void launch_prefill(const PrefillParams& params, Queue& queue);

/// `kChannels` is for a gate for each channel.
template <DType kDType, int kDim, bool kChannels>
void launch_scan(const ScanParams& params, Queue& queue);

template <DType kDType, int kDim>
void launch_head_gradients(const SpanParams& params, Queue& queue);

template <DType kDType>
void launch_channel_gradients(const SpanParams& params, Queue& queue);

struct Kernels {
  void (*forward)(const ForwardParams&, Queue&);
  void (*backward)(Features, const PassPlanner&, Queue&);
  void (*decode)(bool fp8, const DecodeParams&, Queue&);
  void (*prefill)(const PrefillParams&, Queue&);
};

Kernels kernels_for(const AttentionProblem& problem);

void forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue);
void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue);
/// The tiles of a bias that the kernel takes through TMA, each of so many queries.
TensorMap bias_map(const AttentionProblem& problem, int tile_rows, Queue& queue);
/// Makes `arrays.d_bias`. The other arrays have aligned rows.
void bias_gradient(const AttentionProblem& problem, const Workload& workload,
                   const StatisticsTable& statistics, const BackwardArrays& arrays, Queue& queue);
/// See `Workload::part_bits`.
int query_part_bits(const AttentionProblem& problem, const BackwardTuning& tuning,
                    const DeviceInfo& device);
/// After how many more works a line is likely to be complete, or 0 if waiting does not pay.
int rounding_lag(const AttentionProblem& problem, const Workload& workload,
                 const DeviceInfo& device);
/// Whether the blocks of a backward pass over the queries side by side.
bool passes_in_step(const AttentionProblem& problem);
/// How many query heads of a GQA group a block of the backward sums dk and dv over.
int heads_per_key_tile(const AttentionProblem& problem, const DeviceInfo& device);
DecodePlanning plan_decode(const AttentionProblem& problem, Queue& queue);
DecodePlanning plan_prefill(const AttentionProblem& problem, Queue& queue);
/// For a batch-invariant call: each sequence takes one of the two kernels.
DecodePlanning plan_decode_then_prefill(const AttentionProblem& problem, Queue& queue);
linear::Scanner linear_scanner(const LinearProblem& problem);

}  // namespace attnkit::gpu::sm90
