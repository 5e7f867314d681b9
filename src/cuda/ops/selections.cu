// A block sorts a row's ids, and drops repeats, by setting their bits in a bitmap and reading it
// back. The bitmap covers a window of ids, which then jumps to the lowest id that is left.
#include "cuda/ops/selections.h"

#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kMostWordsPerThread = 32;
constexpr int kIdsAtOnce = 8;  // of a thread, as the time goes into waiting for them
constexpr int kStagedIds = 2560;

/// Each thread reads back 2 to the power of `word_bits` neighbouring words.
__global__ void __launch_bounds__(kThreads) sort_kernel(const SelectionJob job, int word_bits) {
  __shared__ std::uint32_t bitmap[kMostWordsPerThread][kThreads];
  __shared__ int staged[kStagedIds];  // so that the table is written in whole sectors
  __shared__ BlockScan<int, kThreads> scan;
  __shared__ int lowest_left;
  pdl_launch_dependents();

  const int words = 1 << word_bits, window = kThreads * words * kKeysPerWord;
  const std::int64_t offset = job.offset_of(blockIdx.x);
  int* entry = job.entry(blockIdx.x);
  int count = 0;
  for (int first = 0; first < kMaxLength;) {
    for (int word = 0; word < words; ++word) bitmap[word][threadIdx.x] = 0;
    if (threadIdx.x == 0) lowest_left = kMaxLength;
    __syncthreads();

    int lowest = kMaxLength;
    for (int at = threadIdx.x; at < job.size; at += kIdsAtOnce * kThreads) {
      int ids[kIdsAtOnce];
#pragma unroll
      for (int i = 0; i < kIdsAtOnce; ++i) ids[i] = job.id(offset, min(at + i * kThreads, job.size - 1));
#pragma unroll
      for (const int id : ids) {
        const int bit = id - first, word = bit >> 5;
        if (bit >= window || id == kMaxLength) {
          lowest = min(lowest, id);
        } else if (bit >= 0) {
          atomicOr(&bitmap[word & (words - 1)][word >> word_bits], 1U << (bit & 31));
        }
      }
    }
    if (lowest < kMaxLength) atomicMin(&lowest_left, lowest);
    __syncthreads();

    const int next = lowest_left;
    int own = 0;
    for (int word = 0; word < words; ++word) own += __popc(bitmap[word][threadIdx.x]);
    auto [place, found] = scan.exclusive(own);
    int* ids = entry + 1 + count;
    for (int word = 0; word < words; ++word) {
      const int first_id = first + (threadIdx.x * words + word) * kKeysPerWord;
      for (std::uint32_t left = bitmap[word][threadIdx.x]; left != 0; left &= left - 1, ++place) {
        if (const int id = first_id + __ffs(left) - 1; place < kStagedIds) {
          staged[place] = id;
        } else {
          ids[place] = id;
        }
      }
    }
    __syncthreads();
    for (int at = threadIdx.x; at < min(found, kStagedIds); at += kThreads) ids[at] = staged[at];
    count += found;
    first = next;
  }
  if (threadIdx.x == 0) *entry = count;
}

__global__ void bits_kernel(const SelectionBits bits) {
  for_each_item(bits.entries, [&](std::int64_t entry) { bits.fill(entry); });
}

}  // namespace

void sort_selections(const SelectionJob& job, Queue& queue) {
  int word_bits = 0;
  while ((kThreads * kKeysPerWord << word_bits) < job.blocks &&
         (1 << word_bits) < kMostWordsPerThread) {
    ++word_bits;
  }
  queue.launch(sort_kernel, {job.table_rows, kThreads}, job, word_bits);
}

void fill_selection_bits(const SelectionBits& bits, Queue& queue) {
  queue.launch(bits_kernel, queue.grid_for(bits.entries), bits);
}

}  // namespace attnkit::gpu
