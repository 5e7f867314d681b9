// Merges the sorted selections of a list's tokens. A block takes a list, and each of its warps a
// range of the ids.
#include "cuda/gather/gather.h"
#include "cuda/ptx/warp.cuh"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

/// Lanes take the tokens in turn, so this turns a set of lanes into the set of their tokens.
ATTNKIT_DEVICE unsigned tokens_of(unsigned lanes, int tokens) {
  for (int half = kWarpSize / 2; half >= tokens; half /= 2) lanes |= lanes >> half;
  return lanes & low_bits(tokens);
}

/// Writes the union of `ids[places]` of all tokens, and returns its size. The lanes look at the
/// next few ids of each token. No id still to come is below the smallest of the last of those.
ATTNKIT_DEVICE int merge(const int* ids, Range places, int tokens, int* united) {
  const bool is_last = lane_index() >= kWarpSize - tokens;
  const unsigned own_lanes = __match_any_sync(kAllLanes, lane_index() % tokens);
  const unsigned below = low_bits(lane_index());
  int count = 0;
  for (int at = places.begin + lane_index() / tokens; __any_sync(kAllLanes, at < places.end);) {
    const int id = at < places.end ? ids[at] : kMaxLength;
    const int limit = __reduce_min_sync(kAllLanes, is_last ? id : kMaxLength);
    const bool takes = at < places.end && id <= limit;
    at += __popc(__ballot_sync(kAllLanes, takes) & own_lanes);

    const unsigned same = __match_any_sync(kAllLanes, takes ? id : -1);
    const bool writes = takes && (same & below) == 0;
    const unsigned writers = __ballot_sync(kAllLanes, writes);
    if (writes) {
      united[count + __popc(writers & below)] = id << kMostTokensPerList | tokens_of(same, tokens);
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
  const int size = merge(own.ids, places, tokens, entry + 1 + begin);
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
