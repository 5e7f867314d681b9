// Merges the sorted selections of a list's tokens. A block takes a list, and each of its warps a
// range of the ids.
#include "cuda/gather/gather.h"
#include "cuda/ptx/warp.cuh"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

/// The tokens that select each of a run of ids, as a byte. Shared memory finds them faster
/// than `match.any` does. They are zeros between two rounds.
constexpr int kWindow = 2048;
using Window = std::uint32_t[kWindow / 4];

/// Writes the union of `ids[places]` of all tokens, and returns its size. Lanes take the tokens in
/// turn, and look at the next few ids of each. None still to come is below the least of the last.
ATTNKIT_DEVICE int merge(const int* ids, Range places, int tokens, Window& window, int* united) {
  const int token = lane_index() % tokens;
  const bool is_last = lane_index() >= kWarpSize - tokens;
  const unsigned own_lanes = __match_any_sync(kAllLanes, token), below = low_bits(lane_index());
  for (int at = lane_index(); at < kWindow / 4; at += kWarpSize) window[at] = 0;
  int count = 0;
  for (int at = places.begin + lane_index() / tokens; __any_sync(kAllLanes, at < places.end);) {
    const int id = at < places.end ? ids[at] : kMaxLength;
    const int limit = __reduce_min_sync(kAllLanes, is_last ? id : id + kWindow - 1);
    const bool takes = at < places.end && id <= limit;
    at += __popc(__ballot_sync(kAllLanes, takes) & own_lanes);

    std::uint32_t& word = window[id % kWindow / 4];
    const int shift = id % 4 * 8;
    __syncwarp();
    if (takes) atomicOr(&word, 1U << token << shift);
    __syncwarp();
    const unsigned selectors = word >> shift & 0xFF;
    __syncwarp();
    const bool writes = takes && (selectors & low_bits(token)) == 0;
    if (writes) reinterpret_cast<std::uint8_t*>(&word)[id % 4] = 0;
    const unsigned writers = __ballot_sync(kAllLanes, writes);
    if (writes) {
      united[count + __popc(writers & below)] = id << kMostTokensPerList | selectors;
    }
    count += __popc(writers);
  }
  return count;
}

/// Moves the warps' pieces together, and returns their size.
ATTNKIT_DEVICE int close_gaps(const Range (&pieces)[kWarps], int* united) {
  int count = 0;
  for (const Range piece : pieces) {
    for (int first = 0; piece.begin > count && first < piece.size(); first += kThreads) {
      const int at = first + threadIdx.x;
      const int block = at < piece.size() ? united[piece.begin + at] : 0;
      __syncthreads();
      if (at < piece.size()) united[count + at] = block;
    }
    count += piece.size();
  }
  return count;
}

__global__ void __launch_bounds__(kThreads) unite_kernel(const __grid_constant__ Lists lists) {
  __shared__ Range pieces[kWarps];
  __shared__ Window windows[kWarps];
  pdl_launch_dependents();
  const int number = blockIdx.x, line = number / lists.per_line * lists.unions.sharers;
  const ListWork work = lists.of_list(line * lists.per_line + number % lists.per_line);
  if (work.token < 0) return;

  const int tokens = lists.tokens_per_list(), token = lane_index() % tokens;
  const MaskedRow row{lists.mask, work.sequence, work.head, work.token + token};
  const Range band = token < work.tokens ? row.band() : Range{};
  const Selection own = band.size() > 0 ? row.selection(0) : Selection{};

  // The ranges hold as many of the first token's ids each.
  const Selection first = Selection::of(lists.mask.leaves[0], work.sequence, work.head, work.token);
  const auto start_of = [&](int warp) {
    const int at = static_cast<int>(std::int64_t{first.count} * warp / kWarps);
    return warp == 0 ? 0 : at < first.count ? first.ids[at] * first.block_size : kMaxLength;
  };
  const int warp = threadIdx.x / kWarpSize, start = start_of(warp);
  const Range places{own.blocks_before(max(start, band.begin)),
                     own.blocks_before(min(start_of(warp + 1), band.end + own.block_size - 1))};

  // Earlier ranges hold no more than their ids, with or without repeats.
  const int before = __reduce_add_sync(kAllLanes, lane_index() < tokens ? places.begin : 0);
  const int begin = min(before, start / first.block_size);
  int* entry = lists.union_of(work.list);
  const int size = merge(own.ids, places, tokens, windows[warp], entry + 1 + begin);
  if (lane_index() == 0) pieces[warp] = {begin, begin + size};
  __syncthreads();
  const int count = close_gaps(pieces, entry + 1);
  if (threadIdx.x == 0) *entry = count;
}

}  // namespace

void unite_selections(const Lists& lists, Queue& queue) {
  queue.launch(unite_kernel, {lists.range.size() / lists.unions.sharers, kThreads}, lists);
}

}  // namespace attnkit::gpu
