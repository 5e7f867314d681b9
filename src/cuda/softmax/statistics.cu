#include "cuda/softmax/statistics.h"

#include <cfloat>

#include "cuda/runtime/strided.cuh"
#include "cuda/softmax/modifiers.h"
#include "cuda/softmax/row_results.h"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerQuery = 8;

struct StatisticsParams {
  StatisticsTable table;
  SequenceTable sequences;
  SavedRows saved;
  int heads, dim;
  Clearing clearing;
  bool beside_planner;
};

/// An output and its gradient, in whole runs of 16-bit elements.
template <class Element>
struct AlignedOutputs {
  static constexpr int kBlocks = 5;  ///< on a multiprocessor

  Rows out, d_out;

  /// The dot product of the two runs that start at `column`.
  ATTNKIT_DEVICE float dot(const Sequence& sequence, int row, int head, int column) const {
    const auto run_of = [&](const Rows& array) {
      const auto* run = array.at<Element>(sequence, Axis::kQueries, row, head);
      return reinterpret_cast<const uint4*>(run + column);
    };
    const auto product = [](std::uint32_t x, std::uint32_t y) {
      const float2 p = unpack<Element>(x), q = unpack<Element>(y);
      return p.x * q.x + p.y * q.y;
    };
    // Only d_out is read again.
    const uint4 a = __ldcs(run_of(out)), b = __ldg(run_of(d_out));
    return product(a.x, b.x) + product(a.y, b.y) + product(a.z, b.z) + product(a.w, b.w);
  }
};

/// The same in any layout and dtype.
struct StridedOutputs {
  static constexpr int kBlocks = 2;

  Strided out, d_out;

  ATTNKIT_DEVICE float dot(const Sequence& sequence, int row, int head, int column) const {
    const Strided::Index first{out.shape[0] == 1 ? 0 : sequence.index, sequence.q_begin + row, head,
                               column};
    const Run a = out.read_run(first), b = d_out.read_run(first);
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < Run::kLength; ++i) sum += a.values[i] * b.values[i];
    return sum;
  }
};

/// One TileStatistics, of a size that is known only at run time.
struct TileValues {
  float *lse, *delta;
  Maxima* maxima;

  ATTNKIT_DEVICE TileValues(const StatisticsTable& table, std::int64_t index)
      : lse(table.values + index * StatisticsTable::floats_per_tile(table.slots)),
        delta(lse + table.slots.tile_rows),
        maxima(reinterpret_cast<Maxima*>(delta + table.slots.tile_rows)) {}
};

ATTNKIT_DEVICE float in_base_of(const StatisticsTable& table, float logarithm) {
  return table.natural_lse ? logarithm : logarithm * kLog2E;
}

/// Gives each huge row of a tile its terms in place of its lse.
ATTNKIT_DEVICE Maxima split_huge_rows(const StatisticsParams& params, const TileSlots::Tile& tile,
                                      int head, std::int64_t index) {
  const StatisticsTable& table = params.table;
  float* maxima = TileValues(table, gridDim.x).lse + index * table.slots.tile_rows;
#pragma unroll 1
  for (int at = threadIdx.x; at < table.slots.tile_rows; at += kThreads) {
    maxima[at] = 0.0F;
    const float* lse =
        params.saved.lse.at<float>(tile.sequence, Axis::kQueries, tile.first + at, head);
    if (lse == nullptr || !is_huge(*lse, params.saved.terms.huge)) continue;
    const auto [max, rest] =
        params.saved.terms_of(tile.sequence, tile.first + at, head, *lse, table.unit);
    TileValues(table, index).lse[at] = in_base_of(table, rest);
    maxima[at] = max;
  }
  return {maxima, 1};
}

template <class Outputs>
__global__ void __launch_bounds__(kThreads, Outputs::kBlocks)
    statistics_kernel(const __grid_constant__ StatisticsParams params,
                      const __grid_constant__ Outputs outputs) {
  pdl_launch_dependents();
  // One block's wait keeps the backward behind the planner, which has waited for all before it.
  if (!params.beside_planner || blockIdx.x == 0) pdl_wait();
  if (params.sequences.has_no_tiles()) return;
  const TileSlots& slots = params.table.slots;
  const int head = blockIdx.x % params.heads, slot = blockIdx.x / params.heads;
  const std::int64_t index = head * slots.count + slot;
  const TileSlots::Tile tile = slots.find(params.sequences, slot);
  const Sequence& sequence = tile.sequence;

  const TileValues statistics(params.table, index);
  bool has_huge_rows = false;
  const int lane = threadIdx.x % kLanesPerQuery;
#pragma unroll 2
  for (int at = threadIdx.x / kLanesPerQuery; at < slots.tile_rows;
       at += kThreads / kLanesPerQuery) {
    const int row = tile.first + at;
    float lse = -kInfinity, delta = 0.0F;
    if (row < sequence.q_len) {
      const auto* d_lse = params.saved.d_lse.at<float>(sequence, Axis::kQueries, row, head);
      lse = __ldg(params.saved.lse.at<float>(sequence, Axis::kQueries, row, head));
      if (d_lse != nullptr && lane == 0) delta = -__ldg(d_lse);
#pragma unroll 2
      for (int run = lane; run * Run::kLength < params.dim; run += kLanesPerQuery) {
        delta += outputs.dot(sequence, row, head, run * Run::kLength);
      }
    }
    delta = sum_over<kLanesPerQuery>(delta);
    if (lane == 0) {
      const bool blind = lse == -kInfinity;
      statistics.lse[at] = blind ? kInfinity : in_base_of(params.table, lse);
      statistics.delta[at] = blind ? 0.0F : delta;
      has_huge_rows |= is_huge(lse, params.saved.terms.huge);
    }
  }
  const Maxima maxima =
      __syncthreads_or(has_huge_rows) ? split_huge_rows(params, tile, head, index) : Maxima{};
  if (threadIdx.x == 0) *statistics.maxima = maxima;

  const Clearing& clearing = params.clearing;
  auto* zeros = reinterpret_cast<float4*>(clearing.per_tile + index * clearing.floats_per_tile);
  for (int at = threadIdx.x; at < clearing.floats_per_tile / 4; at += kThreads) zeros[at] = {};
  if (clearing.counter != nullptr && threadIdx.x == 0 && blockIdx.x == 0) *clearing.counter = 0;
}

constexpr int kSinkThreads = kWarpSize * kWarpSize;

__global__ void __launch_bounds__(kSinkThreads)
    sink_gradient_kernel(StatisticsTable table, HeadValues sinks, HeadValues d_sinks) {
  const int head = blockIdx.x, tile_rows = table.slots.tile_rows;
  const std::int64_t rows = std::int64_t{table.slots.count} * tile_rows;
  const float sink = sinks[head];
  float sum = 0.0F;
  for (std::int64_t row = threadIdx.x; row < rows; row += kSinkThreads) {
    const TileValues tile(table, (head * rows + row) / tile_rows);
    const int at = row % tile_rows;
    const auto [maxima, exist] = *tile.maxima;
    const float logit = exist != 0 ? sink - __fmul_rn(maxima[at], table.unit) : sink;
    const float lse = tile.lse[at];
    sum -= (table.natural_lse ? expf(logit - lse) : exp2f(logit * kLog2E - lse)) * tile.delta[at];
  }

  __shared__ float warp_sums[kWarpSize];
  sum = sum_over<kWarpSize>(sum);
  if (lane_index() == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = sum_over<kWarpSize>(warp_sums[lane_index()]);
  if (threadIdx.x == 0) write_real(d_sinks.data, d_sinks.dtype, head * d_sinks.stride, sum);
}

__global__ void huge_lse_kernel(Strided lse, float huge, int* found) {
  for_each_item(lse.rows(), [&](std::int64_t row) {
    if (is_huge(lse.read(lse.offset(lse.index_of_row(row))), huge)) *found = 1;
  });
}

}  // namespace

SavedRows SavedRows::of(const BackwardArrays& arrays) {
  const int epsilons = arrays.lse_rounds_otherwise ? kOtherKernelEpsilons : kSameKernelEpsilons;
  return {Rows::of(arrays.lse), Rows::of(arrays.d_lse),
          TermRows::of(arrays.lse, arrays.lse_terms, arrays.out.dtype), epsilons * FLT_EPSILON};
}

const int* find_huge_lse(const TensorView& lse, DType dtype, Queue& queue) {
  int* found = queue.zeroed_scratch<int>(1);
  queue.launch(huge_lse_kernel, queue.grid_for(lse.elements()), Strided::of(lse), huge_lse(dtype),
               found);
  return found;
}

void compute_statistics(const StatisticsTable& table, const Workload& workload,
                        const BackwardArrays& arrays, const Clearing& clearing, Queue& queue) {
  const StatisticsParams params{.table = table,
                                .sequences = workload.sequences,
                                .saved = SavedRows::of(arrays),
                                .heads = static_cast<int>(arrays.out.shape[2]),
                                .dim = static_cast<int>(arrays.out.shape[3]),

                                .clearing = clearing,
                                .beside_planner = workload.mask.exists()};
  const auto launch = [&]<class Outputs>(const Outputs& outputs) {
    queue.launch(statistics_kernel<Outputs>,
                 {.blocks = std::int64_t{table.slots.count} * params.heads,
                  .threads = kThreads,
                  .pdl = true},
                 params, outputs);
  };
  const Strided out = Strided::of(arrays.out), d_out = Strided::of(arrays.d_out);
  if (!out.whole_runs || !d_out.whole_runs || out.dtype == DType::kFloat32) {
    launch(StridedOutputs{out, d_out});
  } else if (out.dtype == DType::kFloat16) {
    launch(AlignedOutputs<__half>{Rows::of(arrays.out), Rows::of(arrays.d_out)});
  } else {
    launch(AlignedOutputs<__nv_bfloat16>{Rows::of(arrays.out), Rows::of(arrays.d_out)});
  }
}

void compute_sink_gradients(const StatisticsTable& table, const TensorView& sinks,
                            const TensorView& d_sinks, Queue& queue) {
  queue.launch(sink_gradient_kernel, {sinks.shape[0], kSinkThreads}, table, HeadValues::of(sinks),
               HeadValues::of(d_sinks));
}

}  // namespace attnkit::gpu
