#include <algorithm>

#include "cuda/common/decode.h"
#include "cuda/common/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kRunsPerBlock = 4 * kThreads;
constexpr int kMaxBlocksPerSequence = 128;

struct Transfer {
  Strided from, to;
  HeadScale scale;

  ATTNKIT_HOST_DEVICE int runs_per_row() const {
    return ceil_div(static_cast<int>(to.shape[3]), Run::kLength);
  }
  ATTNKIT_HOST_DEVICE int runs_per_token() const {
    return static_cast<int>(to.shape[2]) * runs_per_row();
  }
};

struct AppendParams {
  Transfer arrays[2];  // k, then v
  int blocks_per_sequence;
  int* faulty;
};

ATTNKIT_DEVICE bool any_query_sees(const DecodeParams& params, const Sequence& sequence,
                                   Range keys) {
  const DecodeSchedule& schedule = params.schedule;
  for (int word = keys.begin / kKeysPerWord; word * kKeysPerWord < keys.end; ++word) {
    for (int row = 0; row < sequence.q_len * schedule.group * schedule.kv_heads; ++row) {
      const auto seen =
          params.mask.bits(sequence, row / sequence.q_len, row % sequence.q_len, word);
      if ((seen & bits_of(keys, word * kKeysPerWord)) != 0) return true;
    }
  }
  return false;
}

/// Whether a page that is read or written does not exist. The whole block looks.
ATTNKIT_DEVICE bool needs_missing_page(const DecodeParams& params, const CacheIndex::Entry& entry) {
  const CacheIndex& cache = params.schedule.cache;
  const Sequence& sequence = entry.sequence;
  if (cache.table.data == nullptr || sequence.k_len == 0) return false;
  const Range seen = params.schedule.seen_keys(sequence, {0, sequence.q_len});
  const int first_key = seen.size() > 0 ? min(seen.begin, entry.old_length) : entry.old_length;
  const int end = ceil_div(sequence.k_len, cache.page_size);
  const auto for_each_missing = [&](auto visit) {
#pragma unroll 4
    for (int ordinal = first_key / cache.page_size + threadIdx.x; ordinal < end;
         ordinal += kThreads) {
      if (cache.page(sequence.index, ordinal) < 0) visit(ordinal * cache.page_size);
    }
  };

  bool missing = false;
  for_each_missing([&](int) { missing = true; });
  if (missing) {
    missing = false;
    for_each_missing([&](int key) {
      const Range keys{key, min(key + cache.page_size, sequence.k_len)};
      missing = missing || keys.end > entry.old_length || any_query_sees(params, sequence, keys);
    });
  }
  return __syncthreads_or(missing);
}

/// Every block of a sequence checks it for itself, so none writes before the verdict.
__global__ void __launch_bounds__(kThreads)
    append_kernel(const __grid_constant__ DecodeParams params,
                  const __grid_constant__ AppendParams append) {
  const DecodeSchedule& schedule = params.schedule;
  const CacheIndex& cache = schedule.cache;
  const int index = blockIdx.x / append.blocks_per_sequence;
  const int block = blockIdx.x % append.blocks_per_sequence;
  const CacheIndex::Entry entry = cache.entry(schedule.queries[index]);
  const int key_runs = append.arrays[0].runs_per_token();
  const int runs_per_token = key_runs + append.arrays[1].runs_per_token();
  const int tokens_per_block = ceil_div(kRunsPerBlock, runs_per_token);
  const int tokens = entry.sequence.k_len - entry.old_length;
  if (block > 0 && block * tokens_per_block >= tokens) return;

  const bool faulty = !entry.well_formed || needs_missing_page(params, entry);
  if (block == 0 && threadIdx.x == 0) append.faulty[index] = faulty;
  if (faulty) return;

  const int batch = schedule.queries.packed != nullptr ? 0 : index;
  for (int first = block * tokens_per_block; first < tokens;
       first += append.blocks_per_sequence * tokens_per_block) {
    const int runs = min(tokens_per_block, tokens - first) * runs_per_token;
    for (int at = threadIdx.x; at < runs; at += kThreads) {
      const int token = first + at / runs_per_token, in_token = at % runs_per_token;
      const Transfer& array = append.arrays[in_token < key_runs ? 0 : 1];
      const int in_array = in_token < key_runs ? in_token : in_token - key_runs;
      const int head = in_array / array.runs_per_row();
      const int column = in_array % array.runs_per_row() * Run::kLength;
      Run run = array.from.read_run({batch, entry.sequence.q_begin + token, head, column});
      const float scale = array.scale[head];
      for (float& value : run.values) value /= scale;
      const int key = entry.old_length + token;
      const int page = cache.page(index, key / cache.page_size);
      array.to.write_run({page, key % cache.page_size, head, column}, run);
    }
  }
}

}  // namespace

const int* check_and_append(const CacheProblem& problem, const DecodeParams& params, Queue& queue) {
  const KvCache& cache = problem.cache;
  const int sequences = params.schedule.queries.count;
  AppendParams append{.arrays = {{{}, Strided::of(cache.k), params.k_scale},
                                 {{}, Strided::of(cache.v), params.v_scale}},
                      .blocks_per_sequence = 1,
                      .faulty = queue.scratch<int>(sequences)};
  if (problem.new_k && problem.new_v) {
    append.arrays[0].from = Strided::of(*problem.new_k);
    append.arrays[1].from = Strided::of(*problem.new_v);
    const std::int64_t runs = problem.new_k->shape[1] * (append.arrays[0].runs_per_token() +
                                                         append.arrays[1].runs_per_token());
    append.blocks_per_sequence = static_cast<int>(
        std::clamp<std::int64_t>(ceil_div(runs, kRunsPerBlock), 1, kMaxBlocksPerSequence));
  }
  queue.launch(append_kernel, {std::int64_t{sequences} * append.blocks_per_sequence, kThreads},
               params, append);
  return append.faulty;
}

}  // namespace attnkit::gpu
