// Lists the tiles that a sequence's few queries see under a mask, so that the blocks share those
// alone.
#include <algorithm>
#include <span>

#include "cuda/decode/decode.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kThreads = 512;
static_assert(kDecodeKeys == kKeysPerCell);

/// By the whole block. Each round takes a word of 32 tiles for each thread. Returns their number.
ATTNKIT_DEVICE int list_tiles(const DecodeParams& params, const Sequence& sequence, Range heads,
                              int* tiles) {
  __shared__ std::uint32_t words[kThreads];
  __shared__ BlockScan<int, kThreads> scan;
  const int rows = sequence.q_len * heads.size();
  const Range keys = params.mask.band.keys_of(sequence);
  const int end_word = keys.size() > 0 ? ceil_div(keys.end, kKeysPerCoverage) : 0;
  int count = 0;
  for (int first = keys.begin / kKeysPerCoverage; first < end_word; first += kThreads) {
    words[threadIdx.x] = 0;
    __syncthreads();
    for (int at = threadIdx.x; at < min(end_word - first, kThreads) * rows; at += kThreads) {
      const int word = at / rows, row = at % rows;
      const Coverage cells =
          params.mask.coverage(sequence, heads.begin + row % heads.size(), row / heads.size(),
                               (first + word) * kCellsPerCoverage);
      if (cells.any != 0) atomicOr(&words[word], cells.any);
    }
    __syncthreads();
    std::uint32_t left = words[threadIdx.x];
    const auto [before, total] = scan.exclusive(__popc(left));
    for (int at = count + before; left != 0; left &= left - 1) {
      tiles[at++] = (first + threadIdx.x) * kCellsPerCoverage + __ffs(left) - 1;
    }
    count += total;
  }
  return count;
}

/// A block for each sequence.
__global__ void __launch_bounds__(kThreads)
    list_tiles_kernel(const __grid_constant__ DecodeParams params, int heads_per_list) {
  pdl_launch_dependents();
  const TileListing& listing = params.schedule.listing;
  const Sequence sequence = params.schedule.entry(blockIdx.x).sequence;
  if (!listing.covers(sequence)) return;
  const int past_the_keys = ceil_div(sequence.k_len, kDecodeKeys);
  int longest = 0;
  for (int list = 0; list < listing.per_sequence; ++list) {
    const int size =
        list_tiles(params, sequence, {list * heads_per_list, (list + 1) * heads_per_list},
                   listing.list_of({sequence, list}));
    const auto pad = [&](int padded, int from, int to) {
      for (int at = from + threadIdx.x; at < to; at += kThreads) {
        listing.list_of({sequence, padded})[at] = past_the_keys;
      }
    };
    const int grown = max(longest, max(size, 1));
    for (int earlier = 0; earlier < list; ++earlier) pad(earlier, longest, grown);
    pad(list, size, longest = grown);
  }
  if (threadIdx.x == 0) listing.sizes[blockIdx.x] = longest;
}

}  // namespace

TileListing allocate_listing(const DecodeParams& params, int kv_heads, int max_k_len,
                             Queue& queue) {
  const MaskProgram& mask = params.mask;
  const auto leaves = std::span(mask.leaves).first((mask.step_count + 1) / 2);
  const auto shows_earlier_keys = [](const MaskLeaf& leaf) {
    return leaf.kind == MaskLeaf::Kind::kTree || leaf.kind == MaskLeaf::Kind::kPrefix;
  };
  if (std::ranges::all_of(leaves, shows_earlier_keys)) return {};

  TileListing listing{.per_sequence = params.mask_varies_by_head ? kv_heads : 1,
                      .capacity = ceil_div(max_k_len, kDecodeKeys)};
  const std::int64_t lists = std::int64_t{params.schedule.queries.count} * listing.per_sequence;
  listing.sizes = queue.scratch<int>(lists * (listing.capacity + 1));
  listing.tiles = listing.sizes + lists;
  return listing;
}

void list_visible_tiles(const DecodeParams& params, Queue& queue) {
  const DecodeSchedule& schedule = params.schedule;
  const int lists = schedule.listing.per_sequence;
  queue.launch(list_tiles_kernel, {schedule.queries.count, kThreads}, params,
               params.mask_varies_by_head ? schedule.kv_heads * schedule.group / lists : 1);
}

}  // namespace attnkit::gpu
