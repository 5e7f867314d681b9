// A thread moves one run of one token, and neighbouring threads move neighbouring runs.
#include <climits>

#include "attnkit/error.h"
#include "cuda/ops/cache_transfer.cuh"
#include "cuda/ops/cache_write.h"
#include "cuda/runtime/divisor.h"

namespace attnkit::gpu {
namespace {

struct WriteParams {
  Transfer arrays[2];  // k, then v
  Divisor runs_per_row[2];
  int key_runs = 0;  // of one token
  Divisor runs_per_token, page_size;
  TokenOffsets slots;
  std::int64_t slot_count = 0, runs = 0;
};

/// A 64-bit division takes longer than all the rest of a thread's work.
ATTNKIT_DEVICE std::int64_t quotient(std::int64_t dividend, const Divisor& by) {
  return dividend <= INT_MAX ? static_cast<int>(dividend) / by : dividend / by;
}

/// The whole block asks. Every block does, so none writes under a bad scale.
ATTNKIT_DEVICE bool has_bad_scale(const WriteParams& params) {
  const HeadScale &of_k = params.arrays[0].scale, &of_v = params.arrays[1].scale;
  if (of_k.per_head.data == nullptr && of_v.per_head.data == nullptr) return false;
  bool bad = false;
  for (int head = threadIdx.x; head < params.arrays[0].to.shape[2]; head += blockDim.x) {
    bad = bad || isnan(of_k[head]) || isnan(of_v[head]);
  }
  return __syncthreads_or(bad);
}

__global__ void write_kernel(const __grid_constant__ WriteParams params) {
  if (has_bad_scale(params)) return;
  for_each_item(params.runs, [&](std::int64_t run) {
    const std::int64_t token = quotient(run, params.runs_per_token);
    const std::int64_t slot = params.slots[static_cast<int>(token)];
    if (slot < 0 || slot >= params.slot_count) return;
    const std::int64_t page = quotient(slot, params.page_size);

    const auto in_token = static_cast<int>(run - token * int{params.runs_per_token});
    const int array = in_token < params.key_runs ? 0 : 1;
    const int in_array = in_token - array * params.key_runs;
    const int head = in_array / params.runs_per_row[array];
    const int column = in_array % params.runs_per_row[array] * Run::kLength;
    params.arrays[array].move_run({0, token, head, column},
                                  {page, slot - page * int{params.page_size}, head, column});
  });
}

Transfer transfer_of(const CacheWriteProblem::Part& part) {
  if (part.cache.shape[2] * part.cache.shape[3] > kMaxLength) {
    throw Unsupported("the GPU writes at most 2^29 elements of a cache for each token");
  }
  return {Strided::of(part.tokens), Strided::of(part.cache), HeadScale::of(part.scale)};
}

}  // namespace

void write_cache(const CacheWriteProblem& problem, Queue& queue) {
  WriteParams params;
  params.arrays[0] = transfer_of(problem.k);
  if (problem.v) params.arrays[1] = transfer_of(*problem.v);
  for (int array : {0, 1}) params.runs_per_row[array] = params.arrays[array].runs_per_row();
  params.key_runs = params.arrays[0].runs_per_token();
  params.runs_per_token = params.key_runs + params.arrays[1].runs_per_token();
  params.page_size = static_cast<int>(problem.page_size());
  params.slots = {problem.slots.data, problem.slots.dtype, problem.slots.strides[0]};
  params.slot_count = problem.slot_count();
  params.runs = problem.tokens() * int{params.runs_per_token};
  queue.launch(write_kernel, queue.grid_for(params.runs), params);
}

}  // namespace attnkit::gpu
