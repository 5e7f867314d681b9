// Merges the sorted selections of a list's tokens. A warp takes a list, and its lanes look at the
// next few ids of each token. No id still to come is below the smallest of the last of those.
#include "cuda/gather/gather.h"
#include "cuda/gather/walk.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kWarps = 4;

/// Lanes take the tokens in turn, so this turns a set of lanes into the set of their tokens.
ATTNKIT_DEVICE unsigned tokens_of(unsigned lanes, int tokens) {
  for (int half = kWarpSize / 2; half >= tokens; half /= 2) lanes |= lanes >> half;
  return lanes & low_bits(tokens);
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    unite_kernel(const __grid_constant__ Lists lists) {
  constexpr int kIdsAhead = 32;
  pdl_launch_dependents();
  const Unions& unions = lists.unions;
  const int number = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  if (number >= lists.range.size() / unions.sharers) return;
  const int list = number / lists.per_line * unions.sharers * lists.per_line;
  const ListWork work = lists.of_list(list + number % lists.per_line);
  if (work.token < 0) return;

  const int tokens = lists.tokens_per_list(), token = lane_index() % tokens;
  const int place = lane_index() / tokens, last_place = kWarpSize / tokens - 1;
  const MaskedRow row{lists.mask, work.sequence, work.head, work.token + token};
  const Range band = token < work.tokens ? row.band() : Range{};
  const Selection own = band.size() > 0 ? row.selection(0) : Selection{};
  const int end = own.blocks_before(band.end + own.block_size - 1);
  const unsigned own_lanes = __match_any_sync(kAllLanes, token), below = low_bits(lane_index());

  int* entry = lists.union_of(work.list);
  int count = 0;
  for (int at = own.blocks_before(band.begin) + place; __any_sync(kAllLanes, at < end);) {
    const int id = at < end ? own.ids[at] : kMaxLength;
    if (at + kIdsAhead < end) asm volatile("prefetch.global.L1 [%0];" ::"l"(own.ids + at + kIdsAhead));
    const int limit = __reduce_min_sync(kAllLanes, place == last_place ? id : kMaxLength);
    const bool takes = at < end && id <= limit;
    at += __popc(__ballot_sync(kAllLanes, takes) & own_lanes);

    const unsigned same = __match_any_sync(kAllLanes, takes ? id : -1);
    const bool writes = takes && (same & below) == 0;
    const unsigned writers = __ballot_sync(kAllLanes, writes);
    if (writes) {
      entry[1 + count + __popc(writers & below)] = id << kMostTokensPerList | tokens_of(same, tokens);
    }
    count += __popc(writers);
  }
  *entry = count;
}

}  // namespace

void unite_selections(const Lists& lists, Queue& queue) {
  const int unions = lists.range.size() / lists.unions.sharers;
  queue.launch(unite_kernel, {ceil_div(unions, kWarps), kWarps * kWarpSize}, lists);
}

}  // namespace attnkit::gpu
