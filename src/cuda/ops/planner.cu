#include <algorithm>

#include "cuda/ops/planner.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kMostThreads = 2 * kKeysPerCell;  // one for each row of the largest tile

constexpr int kMostBlocksPerMultiprocessor = 32;  // in each phase

/// A block's place among those of its phase.
struct Share {
  int block, blocks;

  template <class Visit>
  ATTNKIT_DEVICE void for_each_item(std::int64_t count, Visit visit) const {
#pragma unroll 1
    for (std::int64_t item = std::int64_t{block} * blockDim.x + threadIdx.x; item < count;
         item += std::int64_t{blocks} * blockDim.x) {
      visit(item);
    }
  }
};

/// What some rows see of one word of keys.
struct Survey {
  Coverage cells{0, ~0U};
  std::uint32_t seen_whole = 0;  ///< the cells that at least one row sees whole
  int next_key = kMaxLength;     ///< after this word, they see nothing before it

  ATTNKIT_DEVICE void join(const Survey& other) {
    cells = {cells.any | other.cells.any, cells.all & other.cells.all};
    seen_whole |= other.seen_whole;
    next_key = min(next_key, other.next_key);
  }

  ATTNKIT_DEVICE Survey of_warp() const {
    return {{__reduce_or_sync(kAllLanes, cells.any), __reduce_and_sync(kAllLanes, cells.all)},
            __reduce_or_sync(kAllLanes, seen_whole),
            __reduce_min_sync(kAllLanes, next_key)};
  }

  /// All lanes of a warp hold the same survey.
  ATTNKIT_DEVICE Survey of_block() const {
    __shared__ alignas(Survey) char memory[sizeof(Survey) * kMostThreads / kWarpSize];
    auto* of_warps = reinterpret_cast<Survey*>(memory);
    __syncthreads();
    if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = *this;
    __syncthreads();
    Survey joint;
#pragma unroll 1
    for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) joint.join(of_warps[warp]);
    return joint;
  }
};

/// A block's threads share the rows of one tile of queries.
class QueryTile {
 public:
  ATTNKIT_DEVICE QueryTile(const PlannerParams& params, const Sequence& sequence, int head,
                           int first)
      : params_(params),
        sequence_(sequence),
        head_(head),
        rows_{first, min(first + params.plan.by_query.slots.tile_rows, sequence.q_len)} {}

  /// Jumps from one word that a row may see to the next, so hidden keys cost nothing.
  ATTNKIT_DEVICE void list_key_tiles(std::int64_t index) const {
    TileListWriter list(params_.plan.by_query, index, sequence_.k_len);
    for (int word = 0; word * kKeysPerCoverage < sequence_.k_len;) {
      const Survey of_warp = survey(word).of_warp(), of_tile = of_warp.of_block();
      mark_seen(word, of_warp.cells.any, of_tile.seen_whole);
      if (threadIdx.x == 0) list.append(word, as_tiles(of_tile.cells));
      word = of_tile.next_key / kKeysPerCoverage;
    }
    if (threadIdx.x == 0) list.close();
  }

  /// Goes by the finished list, which may hold more than the rows see.
  ATTNKIT_DEVICE void join_watchers(std::int64_t index) const {
    __syncthreads();
    const TileList list = params_.plan.by_query[index];
    Range* watchers = params_.watchers + std::int64_t{head_} * params_.key_words.count +
                      params_.key_words.first_of(sequence_);
    const int own_word = rows_.begin / kKeysPerCoverage;
    for (int at = 0; at < list.size; ++at) {
      const Range words = list.runs[at].words;
#pragma unroll 1
      for (int word = words.begin + threadIdx.x; word < words.end; word += blockDim.x) {
        atomicMin(&watchers[word].begin, own_word);
        atomicMax(&watchers[word].end, own_word + 1);
      }
    }
  }

 private:
  template <class Visit>
  ATTNKIT_DEVICE void for_each_own_row(Visit visit) const {
#pragma unroll 1
    for (int row = rows_.begin + threadIdx.x; row < rows_.end; row += blockDim.x) visit(row);
  }

  ATTNKIT_DEVICE Survey survey(int word) const {
    const MaskProgram& program = params_.plan.program;
    Survey own;
    for_each_own_row([&](int row) {
      const Coverage cells = program.coverage(sequence_, head_, row, word * kCellsPerCoverage);
      own.join({cells, cells.all,
                program.next_visible(sequence_, head_, row, (word + 1) * kKeysPerCoverage)});
    });
    return own;
  }

  /// Only a cell that no row sees whole needs a look at its keys.
  ATTNKIT_DEVICE void mark_seen(int word, std::uint32_t cells, std::uint32_t seen_whole) const {
    std::uint32_t* seen = params_.plan.seen.of(sequence_, head_ / params_.group);
    const int first = 2 * word * kCellsPerCoverage;
#pragma unroll 1
    for (int at = threadIdx.x; at < 2 * kCellsPerCoverage; at += blockDim.x) {
      if ((seen_whole >> at / 2 & 1) != 0) seen[first + at] = ~0U;
    }
    for (cells &= ~seen_whole; cells != 0; cells &= cells - 1) {
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        const int at = first + 2 * (__ffs(cells) - 1) + half;
        std::uint32_t keys = 0;
        for_each_own_row(
            [&](int row) { keys |= params_.plan.program.bits(sequence_, head_, row, at); });
        keys = __reduce_or_sync(kAllLanes, keys);
        if (lane_index() == 0 && keys != 0) atomicOr(&seen[at], keys);
      }
    }
  }

  ATTNKIT_DEVICE Coverage as_tiles(Coverage cells) const {
    if (params_.plan.by_key.slots.tile_rows == kKeysPerCell) return cells;
    constexpr std::uint32_t kEven = 0x55555555;
    return {(cells.any | cells.any >> 1) & kEven, cells.all & cells.all >> 1 & kEven};
  }

  const PlannerParams& params_;
  const Sequence& sequence_;
  int head_;
  Range rows_;
};

ATTNKIT_DEVICE void list_by_query(const PlannerParams& params, Share share) {
  const TileSlots& slots = params.plan.by_query.slots;
  for (std::int64_t index = share.block; index < std::int64_t{params.heads} * slots.count;
       index += share.blocks) {
    const auto [sequence, first] = slots.find(params.sequences, index % slots.count);
    if (first >= sequence.q_len) continue;
    const QueryTile tile(params, sequence, index / slots.count, first);
    tile.list_key_tiles(index);
    if (params.key_words.count > 0) tile.join_watchers(index);
  }
}

/// A warp takes a word of keys. Its lanes look that up for 32 cells of queries, and after a
/// transpose each has those cells for the tile of keys whose list it writes.
ATTNKIT_DEVICE void list_by_key(const PlannerParams& params, Share share) {
  const TileLists &by_query = params.plan.by_query, &by_key = params.plan.by_key;
  const TileSlots& slots = params.key_words;
  share.for_each_item(
      std::int64_t{params.heads} * slots.count * kWarpSize, [&](std::int64_t thread) {
        const std::int64_t index = thread / kWarpSize;
        const auto head = static_cast<int>(index / slots.count);
        const auto [sequence, first] = slots.find(params.sequences, index % slots.count);
        if (first >= sequence.k_len) return;

        const int key = first + lane_index() * kKeysPerCell;
        const bool has_list = key < sequence.k_len && key % by_key.slots.tile_rows == 0;
        TileListWriter list(by_key, by_key.index_of(sequence, head, key), sequence.q_len);
        const Range words = params.watchers[index];
        for (int word = words.begin; word < words.end; ++word) {
          const int query = word * kKeysPerCoverage + lane_index() * kKeysPerCell;
          Coverage tiles;
          if (query < sequence.q_len && query % by_query.slots.tile_rows == 0) {
            tiles = by_query[by_query.index_of(sequence, head, query)].at(first / kKeysPerCoverage);
          }
          tiles = {transpose_bits(tiles.any), transpose_bits(tiles.all)};
          if (has_list) list.append(word, tiles);
        }
        if (has_list) list.close();
      });
}

ATTNKIT_DEVICE void fill_tables(const PlannerParams& params, int pass, Share share) {
  for (int at = 0; at < params.job_count; ++at) {
    const TableJob& job = params.jobs[at];
    if (pass >= job.passes()) continue;
    share.for_each_item(job.entries, [&](std::int64_t entry) { job.fill(pass, entry); });
  }
  if (pass > 0) return;
  share.for_each_item(params.seen_words, [&](std::int64_t at) { params.plan.seen.words[at] = 0; });
  share.for_each_item(std::int64_t{params.heads} * params.key_words.count, [&](std::int64_t at) {
    params.watchers[at] = {kMaxLength, 0};
  });
}

/// Each phase has the next blocks of the grid.
struct Phases {
  std::array<int, kPlannerPhases> ends;
  unsigned* finished;  ///< counts blocks, and goes back to 0; null if there is only one phase
};

/// One launch, as a small plan's time would go into more. A block waits for all of the earlier
/// phases, whose blocks have lower numbers and so have been started before it.
__global__ void __launch_bounds__(kMostThreads)
    planner_kernel(const __grid_constant__ PlannerParams params,
                   const __grid_constant__ Phases phases) {
  pdl_wait();
  pdl_launch_dependents();
  if (params.only_if != nullptr && *params.only_if == 0) return;
  int phase = 0, first = 0;
  while (blockIdx.x >= phases.ends[phase]) first = phases.ends[phase++];
  const Share share{static_cast<int>(blockIdx.x) - first, phases.ends[phase] - first};

  if (first > 0 && threadIdx.x == 0) {
    while (*static_cast<volatile unsigned*>(phases.finished) < first) {
    }
    __threadfence();
  }
  __syncthreads();
  if (phase == kListByQuery) {
    list_by_query(params, share);
  } else if (phase == kListByKey) {
    list_by_key(params, share);
  } else {
    fill_tables(params, phase, share);
  }
  __syncthreads();
  if (phases.finished != nullptr && threadIdx.x == 0) {
    __threadfence();
    atomicInc(phases.finished, gridDim.x - 1);
  }
}

/// How many threads a phase can keep busy, if blocks have `block_threads`.
std::int64_t threads_for(const PlannerParams& params, int phase, int block_threads) {
  const std::int64_t heads = params.heads;
  if (phase == kListByQuery) return heads * params.plan.by_query.slots.count * block_threads;
  if (phase == kListByKey) return heads * params.key_words.count * kWarpSize;
  std::int64_t most = phase == 0 ? std::max(params.seen_words, heads * params.key_words.count) : 0;
  for (int at = 0; at < params.job_count; ++at) {
    if (phase < params.jobs[at].passes()) most = std::max(most, params.jobs[at].entries);
  }
  return most;
}

}  // namespace

void launch_planner(const PlannerParams& params, Queue& queue) {
  const SequenceTable& sequences = params.sequences;
  const int rows = sequences.packed != nullptr ? sequences.extent.q_len / sequences.count
                                               : sequences.extent.q_len;
  const int threads = params.heads > 0 && rows <= kWarpSize ? kWarpSize : kMostThreads;
  const std::int64_t most_blocks = queue.info().multiprocessors * kMostBlocksPerMultiprocessor;
  Phases phases{};
  int blocks = 0, count = 0;
  for (int phase = 0; phase < kPlannerPhases; ++phase) {
    const std::int64_t wanted = ceil_div(threads_for(params, phase, threads), threads);
    count += wanted > 0 ? 1 : 0;
    phases.ends[phase] = blocks += static_cast<int>(std::min(wanted, most_blocks));
  }
  if (count > 1) phases.finished = reinterpret_cast<unsigned*>(queue.counters(1));
  queue.launch(planner_kernel, {.blocks = blocks, .threads = threads, .pdl = true}, params, phases);
}

}  // namespace attnkit::gpu
