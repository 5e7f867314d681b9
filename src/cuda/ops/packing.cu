#include "cuda/ops/packing.h"

#include "core/sequences.h"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = 512;

struct Gaps {
  static constexpr int kMaxResults = 5;

  int count = 0;
  Strided arrays[kMaxResults];
  Axis axes[kMaxResults];
  float values[kMaxResults];

  void add(const TokenResult& result) {
    if (!result.array) return;
    arrays[count] = Strided::of(*result.array);
    axes[count] = result.axis;
    values[count++] = result.outside;
  }
};

ATTNKIT_DEVICE void fill_tokens(Strided array, int begin, int end, float value) {
  array.shape[1] = end - begin;
  for_each_element(array, [&](const Strided::Index& index) {
    array.write(array.offset(index) + begin * array.strides[1], value);
  });
}

/// Keeps the well-formed sequences that start after all those kept before them.
ATTNKIT_DEVICE void salvage(const Sequences& given, Sequence* table) {
  int q_end = 0, k_end = 0;
  for (int index = 0; index < given.count; ++index) {
    Sequence sequence = given[index];
    if (!given.well_formed(sequence) || sequence.q_begin < q_end || sequence.k_begin < k_end) {
      sequence = {index, q_end, 0, k_end, 0};
    }
    table[index] = sequence;
    q_end = sequence.q_begin + sequence.q_len;
    k_end = sequence.k_begin + sequence.k_len;
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    check_kernel(Sequences given, Sequence* table, const __grid_constant__ Gaps gaps) {
  __shared__ int longest;
  if (threadIdx.x == 0) longest = 0;
  __syncthreads();
  bool malformed = false;
  int own_longest = 0;
#pragma unroll 4
  for (int index = threadIdx.x; index < given.count; index += kThreads) {
    const Sequence sequence = given[index];
    malformed |= !given.well_formed(sequence);
    own_longest = max(own_longest, longer_side(sequence));
    if (blockIdx.x == 0) table[index] = sequence;
  }
  atomicMax(&longest, own_longest);
  malformed = __syncthreads_or(malformed);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    if (malformed) salvage(given, table);
    table[given.count] = {.q_len = longest};
  }

  const Sequence first = given.count > 0 ? given[0] : Sequence{};
  const Sequence last = given.count > 0 ? given[given.count - 1] : Sequence{};
  for (int at = 0; at < gaps.count; ++at) {
    const Strided& array = gaps.arrays[at];
    const Axis axis = gaps.axes[at];
    const auto tokens = static_cast<int>(array.shape[1]);
    if (malformed) {
      fill_tokens(array, 0, tokens, nanf(""));
    } else {
      fill_tokens(array, 0, begin_of(first, axis), gaps.values[at]);
      fill_tokens(array, begin_of(last, axis) + length_of(last, axis), tokens, gaps.values[at]);
    }
  }
}

/// A counting sort of the sequences, each of which takes a run of entries for its tiles.
__global__ void __launch_bounds__(kThreads)
    order_kernel(SequenceTable sequences, Axis axis, int tile_rows, bool last_tile_first,
                 TileId* order, int* order_size, int* next_number) {
  __shared__ int starts[kThreads];
  __shared__ BlockScan<int, kThreads> scan;
  const auto for_each_sequence = [&](auto visit) {
    if (sequences.has_no_tiles()) return;
    for (int index = threadIdx.x; index < sequences.count; index += kThreads) {
      const Sequence sequence = sequences[index];
      if (!sequences.has_tiles(sequence)) continue;
      const int bucket = kThreads - 1 - min(length_of(sequence, other(axis)) / 128, kThreads - 1);
      const int tiles = ceil_div(length_of(sequence, axis), tile_rows);
      visit(index, tiles, atomicAdd(&starts[bucket], tiles));
    }
  };

  starts[threadIdx.x] = 0;
  __syncthreads();
  for_each_sequence([](int, int, int) {});
  __syncthreads();

  const auto [before, total] = scan.exclusive(starts[threadIdx.x]);
  starts[threadIdx.x] = before;
  if (threadIdx.x == 0) *order_size = total, *next_number = 0;
  __syncthreads();

  for_each_sequence([&](int index, int tiles, int start) {
    for (int rank = 0; rank < tiles; ++rank) {
      order[start + rank] = {index, last_tile_first ? tiles - 1 - rank : rank};
    }
  });
}

/// Only a packed problem calls `list_gaps(gaps)`.
template <class ListGaps>
SequenceTable checked_sequences(const AttentionProblem& problem, Queue& queue, ListGaps list_gaps) {
  SequenceTable sequences{problem.sequences(), {0, 0, problem.q_len(), 0, problem.k_len()}};
  if (!problem.packing) return sequences;

  Gaps gaps;
  list_gaps(gaps);
  auto* table = queue.scratch<Sequence>(sequences.count + 1);
  queue.launch(check_kernel, {gaps.count > 0 ? queue.info().multiprocessors : 1, kThreads},
               sequences_of(problem), table, gaps);
  sequences.packed = table;
  return sequences;
}

}  // namespace

SequenceTable prepare_sequences(const AttentionProblem& problem,
                                std::initializer_list<TokenResult> results, Queue& queue) {
  return checked_sequences(problem, queue, [&](Gaps& gaps) {
    for (const TokenResult& result : results) gaps.add(result);
  });
}

SequenceTable prepare_forward(const AttentionProblem& problem, const ForwardArrays& arrays,
                              const TensorView& out, Queue& queue) {
  static_assert(ForwardArrays::kRowResults.size() < Gaps::kMaxResults);
  return checked_sequences(problem, queue, [&](Gaps& gaps) {
    gaps.add({out});
    for (const auto result : ForwardArrays::kRowResults) {
      gaps.add({arrays.*result, Axis::kQueries, -kInfinity});
    }
  });
}

void order_packed_tiles(Schedule& schedule, const SequenceTable& sequences, Axis axis,
                        Queue& queue) {
  auto* order = queue.scratch<TileId>(schedule.tiles_per_line + 1);
  auto* counters = reinterpret_cast<int*>(order + schedule.tiles_per_line);
  queue.launch(order_kernel, {1, kThreads}, sequences, axis, schedule.tile_rows,
               schedule.last_tile_first, order, counters, counters + 1);
  schedule.order = order;
  schedule.order_size = counters;
  schedule.next_number = counters + 1;
}

}  // namespace attnkit::gpu
