#include <algorithm>

#include "cuda/ops/cache_faults.cuh"
#include "cuda/ops/cache_transfer.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = CacheFaults::kThreads;
constexpr int kRunsPerBlock = 4 * kThreads;
constexpr int kMaxBlocksPerSequence = 128;

struct AppendParams {
  Transfer arrays[2];  // k, then v
  int blocks_per_sequence;
  int* faulty;
  Claims claims;
};

__global__ void __launch_bounds__(kThreads)
    claim_kernel(const __grid_constant__ DecodeParams params, const Claims claims,
                 int blocks_per_sequence) {
  pdl_launch_dependents();
  const int block = blockIdx.x % blocks_per_sequence;
  CacheFaults(params, claims, blockIdx.x / blocks_per_sequence)
      .claim_pages(block * kThreads + threadIdx.x, blocks_per_sequence * kThreads);
}

/// Every block of a sequence checks it for itself, so none writes before the verdict.
__global__ void __launch_bounds__(kThreads)
    append_kernel(const __grid_constant__ DecodeParams params,
                  const __grid_constant__ AppendParams append) {
  const DecodeSchedule& schedule = params.schedule;
  const CacheIndex& cache = schedule.cache;
  const int index = blockIdx.x / append.blocks_per_sequence;
  const int block = blockIdx.x % append.blocks_per_sequence;
  const CacheFaults faults(params, append.claims, index);
  const CacheIndex::Entry& entry = faults.entry();
  const int key_runs = append.arrays[0].runs_per_token();
  const int runs_per_token = key_runs + append.arrays[1].runs_per_token();
  const int tokens_per_block = ceil_div(kRunsPerBlock, runs_per_token);
  const int tokens = entry.sequence.k_len - entry.old_length;
  if (block > 0 && block * tokens_per_block >= tokens) return;

  bool faulty = !entry.well_formed || faults.lacks_a_page_or_scale();
  pdl_wait();
  faulty = faulty || faults.overwrites_a_key();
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
      const int key = entry.old_length + token;
      const int page = cache.page(index, key / cache.page_size);
      array.move_run({batch, entry.sequence.q_begin + token, head, column},
                     {page, key % cache.page_size, head, column});
    }
  }
}

/// None where each sequence searches the whole table sooner than another kernel is launched.
Claims claim_pages(const CacheProblem& problem, const DecodeParams& params, Queue& queue) {
  constexpr int kMostSearchers = 256, kMostSearchedEntries = 16384;
  const OptionalTensor& table = problem.cache.block_table;
  if (!table || !problem.new_k) return {};
  const CacheIndex& cache = params.schedule.cache;
  const std::int64_t sequences = table->shape[0], max_pages = table->shape[1];
  const std::int64_t tokens = problem.new_k->shape[1];
  const std::int64_t searches = tokens > 0 ? ceil_div(tokens - 1, cache.page_size) + 1 : 0;
  if (sequences <= kMostSearchers && searches * max_pages <= kMostSearchedEntries / sequences) {
    return {};
  }
  const Claims claims = Claims::of(cache.pages, problem.new_k->shape[0] * tokens, queue);
  const auto blocks = static_cast<int>(
      std::clamp<std::int64_t>(ceil_div(max_pages, 4 * kThreads), 1, kMaxBlocksPerSequence));
  queue.launch(claim_kernel, {sequences * blocks, kThreads}, params, claims, blocks);
  return claims;
}

}  // namespace

const int* check_and_append(const CacheProblem& problem, const DecodeParams& params, Queue& queue) {
  const KvCache& cache = problem.cache;
  const int sequences = params.schedule.queries.count;
  AppendParams append{.arrays = {{{}, Strided::of(cache.k), params.k_scale},
                                 {{}, Strided::of(cache.v), params.v_scale}},
                      .blocks_per_sequence = 1,
                      .faulty = queue.scratch<int>(sequences),
                      .claims = claim_pages(problem, params, queue)};
  if (problem.new_k && problem.new_v) {
    append.arrays[0].from = Strided::of(*problem.new_k);
    append.arrays[1].from = Strided::of(*problem.new_v);
    const std::int64_t runs = problem.new_k->shape[1] * (append.arrays[0].runs_per_token() +
                                                         append.arrays[1].runs_per_token());
    append.blocks_per_sequence = static_cast<int>(
        std::clamp<std::int64_t>(ceil_div(runs, kRunsPerBlock), 1, kMaxBlocksPerSequence));
  }
  queue.launch(append_kernel,
               {.blocks = std::int64_t{sequences} * append.blocks_per_sequence,
                .threads = kThreads,
                .pdl = append.claims.exist()},
               params, append);
  return append.faulty;
}

}  // namespace attnkit::gpu
