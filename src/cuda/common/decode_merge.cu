#include <algorithm>

#include "cuda/common/decode.h"
#include "cuda/common/partial.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBlocksPerRecord = 8;

/// A block takes one row at a time. Its threads spread over the parts as well as the columns, as
/// the time goes into waiting for memory.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    merge_parts_kernel(const __grid_constant__ DecodeParams params, int dim,
                       int blocks_per_record) {
  __shared__ alignas(16) char memory[kThreads * sizeof(PartialRun)];
  auto* merged = reinterpret_cast<PartialRun*>(memory);
  const PartialResults& partials = params.partials;
  const int runs = dim / Run::kLength, column = threadIdx.x % runs * Run::kLength;

  await_previous_kernel();
  const UnitParts parts = partials.records[blockIdx.x / blocks_per_record];
  if (parts.count <= 1) return;
  const Sequence& sequence = parts.unit.sequence;

  for (int row = blockIdx.x % blocks_per_record; row < partials.rows; row += blocks_per_record) {
    const auto [token, head] = params.query_of(parts.unit, row);
    if (token >= sequence.q_len) return;
    PartialRun own;
#pragma unroll 3
    for (int part = threadIdx.x / runs; part < parts.count; part += kThreads / runs) {
      const std::int64_t at = std::int64_t{parts.slot(part)} * partials.rows + row;
      own.absorb(PartialRun::of(Run::load(partials.out + at * dim + column), partials.lse[at]));
    }
    for (int others = kThreads / 2; others >= runs; others /= 2) {
      if (threadIdx.x >= others && threadIdx.x < 2 * others) merged[threadIdx.x] = own;
      __syncthreads();
      if (threadIdx.x < others) own.absorb(merged[threadIdx.x + others]);
    }
    if (threadIdx.x < runs) {
      own.out().store(params.out.at<Element>(sequence, Axis::kQueries, token, head) + column);
      float* lse = params.lse.at<float>(sequence, Axis::kQueries, token, head);
      if (threadIdx.x == 0 && lse != nullptr) *lse = own.lse();
    }
  }
}

}  // namespace

void merge_parts(const DecodeParams& params, DType dtype, int dim, Queue& queue) {
  const int blocks_per_record = std::min(params.partials.rows, kMaxBlocksPerRecord);
  queue.launch(
      dtype == DType::kFloat16 ? merge_parts_kernel<__half> : merge_parts_kernel<__nv_bfloat16>,
      {.blocks = std::int64_t{params.schedule.records()} * blocks_per_record,
       .threads = kThreads,
       .starts_early = true},
      params, dim, blocks_per_record);
}

}  // namespace attnkit::gpu
