#include "cuda/common/statistics.h"

#include "cuda/common/modifiers.h"
#include "cuda/common/rows.h"
#include "cuda/common/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerQuery = 8;

struct StatisticsParams {
  StatisticsTable table;
  SequenceTable sequences;
  Rows lse, d_lse;
  int heads, dim;
  bool natural_lse;
  Clearing clearing;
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

/// Rounds a huge lse upwards: its rounding error must shrink the weights, never overflow them.
ATTNKIT_DEVICE float to_base_two(float lse) {
  const float scaled = lse * kLog2E;
  return fabsf(scaled) < 0x1p24F ? scaled : scaled + fabsf(scaled) * 0x1p-21F;
}

template <class Outputs>
__global__ void __launch_bounds__(kThreads, Outputs::kBlocks)
    statistics_kernel(const __grid_constant__ StatisticsParams params,
                      const __grid_constant__ Outputs outputs) {
  let_next_kernel_start();
  await_previous_kernel();
  const TileSlots& slots = params.table.slots;
  const int head = blockIdx.x % params.heads, slot = blockIdx.x / params.heads;
  const std::int64_t index = head * slots.count + slot;
  const TileSlots::Tile tile = slots.find(params.sequences, slot);
  const Sequence& sequence = tile.sequence;

  float* statistics = params.table.values + index * 2 * slots.tile_rows;
  const int lane = threadIdx.x % kLanesPerQuery;
#pragma unroll 2
  for (int at = threadIdx.x / kLanesPerQuery; at < slots.tile_rows;
       at += kThreads / kLanesPerQuery) {
    const int row = tile.first + at;
    float lse = -kInfinity, delta = 0.0F;
    if (row < sequence.q_len) {
      const auto* d_lse = params.d_lse.at<float>(sequence, Axis::kQueries, row, head);
      lse = __ldg(params.lse.at<float>(sequence, Axis::kQueries, row, head));
      if (d_lse != nullptr && lane == 0) delta = -__ldg(d_lse);
#pragma unroll 2
      for (int run = lane; run * Run::kLength < params.dim; run += kLanesPerQuery) {
        delta += outputs.dot(sequence, row, head, run * Run::kLength);
      }
    }
    delta = sum_over<kLanesPerQuery>(delta);
    if (lane == 0) {
      const bool blind = lse == -kInfinity;
      statistics[at] = blind ? kInfinity : params.natural_lse ? lse : to_base_two(lse);
      statistics[slots.tile_rows + at] = blind ? 0.0F : delta;
    }
  }

  const Clearing& clearing = params.clearing;
  auto* zeros = reinterpret_cast<float4*>(clearing.per_tile + index * clearing.floats_per_tile);
  for (int at = threadIdx.x; at < clearing.floats_per_tile / 4; at += kThreads) zeros[at] = {};
  if (clearing.counters == nullptr) return;
  if (threadIdx.x == 0) clearing.counters[index] = 0;
  if (threadIdx.x == 0 && blockIdx.x == 0) clearing.counters[gridDim.x] = 0;
}

constexpr int kSinkThreads = kWarpSize * kWarpSize;

__global__ void __launch_bounds__(kSinkThreads)
    sink_gradient_kernel(StatisticsTable table, bool natural_lse, HeadValues sinks,
                         HeadValues d_sinks) {
  const int head = blockIdx.x, tile_rows = table.slots.tile_rows;
  const std::int64_t rows = std::int64_t{table.slots.count} * tile_rows;
  const float sink = sinks[head];
  float sum = 0.0F;
  for (std::int64_t row = threadIdx.x; row < rows; row += kSinkThreads) {
    const float* lse = table.values + 2 * (head * rows + row) - row % tile_rows;
    sum -= (natural_lse ? expf(sink - *lse) : exp2f(sink * kLog2E - *lse)) * lse[tile_rows];
  }

  __shared__ float warp_sums[kWarpSize];
  sum = sum_over<kWarpSize>(sum);
  if (lane_index() == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = sum_over<kWarpSize>(warp_sums[lane_index()]);
  if (threadIdx.x == 0) write_real(d_sinks.data, d_sinks.dtype, head * d_sinks.stride, sum);
}

}  // namespace

void compute_statistics(const StatisticsTable& table, const SequenceTable& sequences,
                        const BackwardArrays& arrays, bool natural_lse, const Clearing& clearing,
                        Queue& queue) {
  const StatisticsParams params{.table = table,
                                .sequences = sequences,
                                .lse = Rows::of(arrays.lse),
                                .d_lse = Rows::of(arrays.d_lse),
                                .heads = static_cast<int>(arrays.out.shape[2]),
                                .dim = static_cast<int>(arrays.out.shape[3]),
                                .natural_lse = natural_lse,
                                .clearing = clearing};
  const auto launch = [&]<class Outputs>(const Outputs& outputs) {
    queue.launch(statistics_kernel<Outputs>,
                 {.blocks = std::int64_t{table.slots.count} * params.heads,
                  .threads = kThreads,
                  .starts_early = true},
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

void compute_sink_gradients(const StatisticsTable& table, bool natural_lse, const TensorView& sinks,
                            const TensorView& d_sinks, Queue& queue) {
  queue.launch(sink_gradient_kernel, {sinks.shape[0], kSinkThreads}, table, natural_lse,
               HeadValues::of(sinks), HeadValues::of(d_sinks));
}

}  // namespace attnkit::gpu
