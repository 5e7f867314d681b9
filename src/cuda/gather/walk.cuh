// The keys of one list, a step at a time: first its regular keys, then what each selection adds.
#pragma once

#include "core/mask/selection.h"
#include "cuda/gather/lists.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

/// A lane has keys number `lane` and `32 + lane` of a step. Those that the row does not see are -1.
struct StepKeys {
  int of[2] = {-1, -1};
};

ATTNKIT_DEVICE Range in_uniform_registers(Range range) { return {uniform(range.begin), uniform(range.end)}; }

ATTNKIT_DEVICE bool is_in_part(const MaskedRow& row, int leaf, int key) {
  if (key < 0) return false;
  if (leaf >= 0) return row.adds(leaf, key);
  return (row.regular_bits(key / kKeysPerWord) >> key % kKeysPerWord & 1) != 0;
}

/// Calls `visit(keys, regular)` for each step of the work's part in which it sees a key. A whole
/// warp calls it.
template <class Visit>
ATTNKIT_DEVICE void for_each_step(const Lists& lists, const ListWork& work, Visit visit) {
  const MaskedRow row{lists.mask, work.sequence, work.head, work.token};
  const Range band = in_uniform_registers(row.band());
  const int part = uniform(work.part);
 if (band.size() == 0) return;
  // One copy of the loop's code serves the regular keys, as leaf -1, and all selections.
#pragma unroll 1
 for (int leaf = lists.has_regular_keys ? -1 : 0; leaf < lists.mask.leaf_count(); ++leaf) {
    const bool regular = leaf < 0;
    if (!regular && !lists.mask.leaves[leaf].is_selection()) continue;
    const Selection selection = regular ? Selection{} : row.selection(leaf);
    const int size = selection.block_size;
    Range places = band;
    if (!regular) {
      places = in_uniform_registers({band.begin > 0 ? selection.blocks_before(band.begin) * size : 0, selection.count * size});
    }
#pragma unroll 1
    for (int first = places.begin, number = 0;; first += kKeysPerStep) {
      if (regular) first = uniform(row.next_regular(first));
      if (first >= places.end) break;
      if (number++ % lists.parts != part) continue;

      StepKeys keys;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int at = first + half * kWarpSize + lane_index();
        if (at >= places.end) continue;
        keys.of[half] = regular ? at : size == 1 ? selection.ids[at] : selection.ids[at / size] * size + at % size;
      }
      if (uniform(keys.of[0]) >= band.end) break;
      if (lists.mask.step_count <= 1 && !regular) {
        for (int& key : keys.of) key = band.contains(key) ? key : -1;
      } else {
#pragma unroll 1
        for (int half = 0; half < 2; ++half) {
          const int key = keys.of[0];
          keys = {{keys.of[1], is_in_part(row, leaf, key) ? key : -1}};
        }
      }
      if (__any_sync(kAllLanes, (keys.of[0] & keys.of[1]) >= 0)) visit(keys, regular);
    }
  }
}

}  // namespace attnkit::gpu
