// A block sorts a row's ids, and drops repeats, by finding each one's rank. Ids set the bit of
// their leading digits in a bitmap, and the bits below it are their rank so far. In each further
// round, that rank names a word and the next five bits a place in it.
#include "cuda/ops/selections.h"

#include "cuda/runtime/divisor.h"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kDigitBits = 5;
constexpr int kMostIdsOnChip = 8 * kThreads;

struct SortParams {
  SelectionJob job;
  int words;        ///< at least one for each id, and as many for each thread
  int first_shift;  ///< leaves the digits that those words have a bit for
  int first_words;
  Divisor rows, heads;  ///< the job's, again
  int* memory;          ///< 4 times `words` for each block, unless they fit on chip
};

/// One value for each of a thread's ids.
template <bool kOnChip>
struct Own {
  int* spilled;
  int held[kMostIdsOnChip / kThreads];

  ATTNKIT_DEVICE int& operator[](int turn) {
    return kOnChip ? held[turn] : spilled[turn * kThreads + threadIdx.x];
  }
};

template <bool kOnChip, class Index>
__global__ void __launch_bounds__(kThreads, 6)
    sort_kernel(const __grid_constant__ SortParams params) {
  __shared__ int on_chip[kOnChip ? 2 * kMostIdsOnChip : 1];
  __shared__ BlockScan<int, kThreads> scan;
  pdl_launch_dependents();
  const SelectionJob& job = params.job;
  const int words = params.words, per_thread = words / kThreads;
  int* bitmap = kOnChip ? on_chip : params.memory + std::int64_t{blockIdx.x} * 4 * words;
  int* before = bitmap + words;
  Own<kOnChip> ids{before + words}, ranks{before + 2 * words};
  const auto for_each_turn = [&](auto visit) {
    if constexpr (kOnChip) {
#pragma unroll
      for (int turn = 0; turn < kMostIdsOnChip / kThreads; ++turn) {
        if (turn < per_thread) visit(turn, turn * kThreads + static_cast<int>(threadIdx.x));
      }
    } else {
      for (int turn = 0; turn < per_thread; ++turn)
        visit(turn, turn * kThreads + static_cast<int>(threadIdx.x));
    }
  };
  const auto for_each_id = [&](auto visit) {
    for_each_turn([&](int turn, int) {
      if (ids[turn] >= 0) visit(ids[turn], ranks[turn]);
    });
  };

  for (int row = blockIdx.x; row < job.table_rows; row += gridDim.x) {
    const int slice = row / params.rows;
    const MaskArray& array = job.indices;
    const Index* given =
        static_cast<const Index*>(array.data) + slice / params.heads * array.sequence_stride +
        slice % params.heads * array.head_stride + row % params.rows * array.row_stride;
    // Nothing uses an id before all are on their way.
    for_each_turn([&](int turn, int at) {
      const Index id = at < job.size ? given[at * array.column_stride] : -1;
      ids[turn] = sizeof(Index) == sizeof(int) || id == static_cast<int>(id) ? id : -1;
    });
    for_each_turn([&](int turn, int) {
      if (ids[turn] >= job.blocks) ids[turn] = -1;
      ranks[turn] = ids[turn] >> params.first_shift >> kDigitBits;
    });

    int count = 0;
    for (int shift = params.first_shift; shift >= 0; shift -= kDigitBits) {
      const auto bit_of = [&](int id) { return 1U << (id >> shift & 31); };
      // Later rounds have a word for each rank, and the first only those that its digits can name.
      const int used = shift == params.first_shift ? params.first_words : words;
      const int own_words = used / kThreads, first = threadIdx.x * own_words;
      for (int at = threadIdx.x; at < used; at += kThreads) bitmap[at] = 0;
      __syncthreads();
      for_each_id([&](int id, int rank) { atomicOr(&bitmap[rank], bit_of(id)); });
      __syncthreads();

      int own = 0;
      for (int at = first; at < first + own_words; ++at) own += __popc(bitmap[at]);
      auto [below, total] = scan.exclusive(own);
      count = total;
      for (int at = first; at < first + own_words; ++at) {
        before[at] = below;
        below += __popc(bitmap[at]);
      }
      __syncthreads();
      for_each_id([&](int id, int& rank) {
        rank = before[rank] + __popc(bitmap[rank] & (bit_of(id) - 1));
      });
      __syncthreads();
    }

    // By way of the bitmap's place, so that the table is written in whole sectors.
    for_each_id([&](int id, int rank) { bitmap[rank] = id; });
    __syncthreads();
    int* entry = job.entry(row);
    for_each_turn([&](int, int at) {
      if (at < count) entry[1 + at] = bitmap[at];
    });
    if (threadIdx.x == 0) *entry = count;
  }
}

__global__ void bits_kernel(const SelectionBits bits) {
  for_each_item(bits.entries, [&](std::int64_t entry) { bits.fill(entry); });
}

}  // namespace

void sort_selections(const SelectionJob& job, Queue& queue) {
  SortParams params{job,    round_up(max_of(job.size, 1), kThreads), 0, 0, job.rows, job.heads,
                    nullptr};
  const auto first_words = [&] {
    return (max_of(job.blocks - 1, 0) >> params.first_shift >> kDigitBits) + 1;
  };
  while (first_words() > params.words) params.first_shift += kDigitBits;
  params.first_words = round_up(first_words(), kThreads);
  std::int64_t blocks = job.table_rows;
  if (params.words > kMostIdsOnChip) {
    blocks = min_of<std::int64_t>(blocks, 4 * queue.info().multiprocessors);
    params.memory = queue.scratch<int>(blocks * 4 * params.words);
  }
  with_constant<true, false>(params.memory == nullptr, [&](auto on_chip) {
    queue.launch(job.indices.dtype == DType::kInt32 ? sort_kernel<on_chip(), std::int32_t>
                                                    : sort_kernel<on_chip(), std::int64_t>,
                 {blocks, kThreads}, params);
  });
}

void fill_selection_bits(const SelectionBits& bits, Queue& queue) {
  queue.launch(bits_kernel, queue.grid_for(bits.entries), bits);
}

}  // namespace attnkit::gpu
