// A block sorts a row's ids, and drops repeats, by finding each one's rank. Ids set the bit of their
// leading digits in a bitmap, and the bits below it are their rank so far. In each further round,
// that rank names a word and the next five bits a place in it.
#include "cuda/ops/selections.h"

#include <bit>

#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kDigitBits = 5;
constexpr int kMostIdsOnChip = 4 * kThreads;

struct SortParams {
  SelectionJob job;
  int words;        ///< at least one for each id, and as many for each thread
  int first_shift;  ///< leaves the digits that those words have a bit for
  int* memory;      ///< 4 times `words` for each block, unless they fit on chip
};

template <bool kOnChip>
__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ SortParams params) {
  __shared__ int on_chip[kOnChip ? 4 * kMostIdsOnChip : 1];
  __shared__ BlockScan<int, kThreads> scan;
  pdl_launch_dependents();
  const SelectionJob& job = params.job;
  const int words = params.words, per_thread = words / kThreads;
  int* bitmap = kOnChip ? on_chip : params.memory + std::int64_t{blockIdx.x} * 4 * words;
  int *before = bitmap + words, *ids = before + words, *ranks = ids + words;
  const auto for_each_own = [&](auto visit) {
    if constexpr (kOnChip) {
#pragma unroll
      for (int turn = 0; turn < kMostIdsOnChip / kThreads; ++turn) {
        if (turn < per_thread) visit(turn, turn * kThreads + threadIdx.x);
      }
    } else {
      for (int turn = 0; turn < per_thread; ++turn) visit(turn, turn * kThreads + threadIdx.x);
    }
  };

  for (std::int64_t row = blockIdx.x; row < job.table_rows; row += gridDim.x) {
    const std::int64_t offset = job.offset_of(row);
    for_each_own([&](int, int at) {
      ids[at] = at < job.size ? job.id(offset, at) : kMaxLength;
      ranks[at] = ids[at] >> params.first_shift >> kDigitBits;
    });
    int count = 0;
    for (int shift = params.first_shift; shift >= 0; shift -= kDigitBits) {
      const auto for_each_id = [&](auto visit) {
        for_each_own([&](int, int at) {
          if (ids[at] != kMaxLength) visit(ranks[at], 1U << (ids[at] >> shift & 31));
        });
      };
      for_each_own([&](int, int at) { bitmap[at] = 0; });
      __syncthreads();
      for_each_id([&](int word, unsigned bit) { atomicOr(&bitmap[word], bit); });
      __syncthreads();

      const int first = threadIdx.x * per_thread;
      int own = 0;
      for_each_own([&](int turn, int) { own += __popc(bitmap[first + turn]); });
      auto [below, total] = scan.exclusive(own);
      count = total;
      for_each_own([&, sum = below](int turn, int) mutable {
        before[first + turn] = sum;
        sum += __popc(bitmap[first + turn]);
      });
      __syncthreads();
      for_each_id([&](int& rank, unsigned bit) { rank = before[rank] + __popc(bitmap[rank] & (bit - 1)); });
      __syncthreads();
    }

    // By way of the bitmap's place, so that the table is written in whole sectors.
    for_each_own([&](int, int at) {
      if (ids[at] != kMaxLength) bitmap[ranks[at]] = ids[at];
    });
    __syncthreads();
    int* entry = job.entry(row);
    for_each_own([&](int, int at) {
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
  SortParams params{job, round_up(max_of(job.size, 1), kThreads), 0, nullptr};
  while ((job.blocks - 1) >> params.first_shift >> kDigitBits >= params.words) {
    params.first_shift += kDigitBits;
  }
  if (params.words <= kMostIdsOnChip) {
    return queue.launch(sort_kernel<true>, {job.table_rows, kThreads}, params);
  }
  const auto blocks = min_of<std::int64_t>(job.table_rows, 4 * queue.info().multiprocessors);
  params.memory = queue.scratch<int>(blocks * 4 * params.words);
  queue.launch(sort_kernel<false>, {blocks, kThreads}, params);
}

void fill_selection_bits(const SelectionBits& bits, Queue& queue) {
  queue.launch(bits_kernel, queue.grid_for(bits.entries), bits);
}

}  // namespace attnkit::gpu
