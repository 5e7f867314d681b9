#include <algorithm>
#include <bit>

#include "cuda/common/decode.h"
#include "cuda/common/partial.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBlocksPerRecord = 16;

/// Writes the first `count` elements of a run, or all of it.
template <class Element>
ATTNKIT_DEVICE void store_within(const Run& run, Element* to, int count) {
  if (count >= Run::kLength && reinterpret_cast<std::uintptr_t>(to) % 16 == 0) return run.store(to);
#pragma unroll
  for (int i = 0; i < Run::kLength; ++i) {
    if (i < count) to[i] = static_cast<Element>(run.values[i]);
  }
}

/// A block takes one row at a time. Its threads spread over the parts as well as the columns, as
/// the time goes into waiting for memory. `runs` is a power of two that covers a row.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    merge_parts_kernel(const __grid_constant__ DecodeParams params, int dim, int runs,
                       int blocks_per_record) {
  __shared__ alignas(16) char memory[kThreads * sizeof(PartialRun)];
  auto* merged = reinterpret_cast<PartialRun*>(memory);
  const PartialResults& partials = params.partials;
  const int column = threadIdx.x % runs * Run::kLength;

  await_previous_kernel();
  const UnitParts parts = partials.records[blockIdx.x / blocks_per_record];
  if (parts.count <= 1) return;
  const Sequence& sequence = parts.unit.sequence;

  for (int row = blockIdx.x % blocks_per_record; row < partials.rows; row += blocks_per_record) {
    const auto [token, head] = params.query_of(parts.unit, row);
    if (token >= sequence.q_len) return;
    PartialRun own;
    const int count = column < dim ? parts.count : 0;
#pragma unroll 3
    for (int part = threadIdx.x / runs; part < count; part += kThreads / runs) {
      const std::int64_t at = std::int64_t{parts.slot(part)} * partials.rows + row;
      own.absorb(
          PartialRun::of(Run::load(partials.out + at * partials.width + column), partials.lse[at]));
    }
    for (int others = kThreads / 2; others >= runs; others /= 2) {
      if (threadIdx.x >= others && threadIdx.x < 2 * others) merged[threadIdx.x] = own;
      __syncthreads();
      if (threadIdx.x < others) own.absorb(merged[threadIdx.x + others]);
    }
    if (threadIdx.x < runs) {
      store_within(own.out(),
                   params.out.at<Element>(sequence, Axis::kQueries, token, head) + column,
                   dim - column);
      float* lse = params.lse.at<float>(sequence, Axis::kQueries, token, head);
      if (threadIdx.x == 0 && lse != nullptr) *lse = own.lse();
    }
    // With one level of merging, no barrier stands between its reads and the next row's writes.
    if (2 * runs == kThreads) __syncthreads();
  }
}

}  // namespace

void merge_parts(const DecodeParams& params, DType dtype, int dim, Queue& queue) {
  const int blocks_per_record = std::min(params.partials.rows, kMaxBlocksPerRecord);
  const auto runs = static_cast<int>(std::bit_ceil<unsigned>(ceil_div(dim, Run::kLength)));
  const auto kernel = dtype == DType::kFloat32   ? merge_parts_kernel<float>
                      : dtype == DType::kFloat16 ? merge_parts_kernel<__half>
                                                 : merge_parts_kernel<__nv_bfloat16>;
  queue.launch(kernel,
               {.blocks = std::int64_t{params.schedule.records()} * blocks_per_record,
                .threads = kThreads,
                .starts_early = true},
               params, dim, runs, blocks_per_record);
}

}  // namespace attnkit::gpu
