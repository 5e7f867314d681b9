// The keys of one list, a step at a time: first its regular keys, then what each selection adds.
// A whole warp calls everything here.
#pragma once

#include "core/mask/selection.h"
#include "cuda/gather/lists.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

/// A lane has keys number `lane` and `32 + lane` of a step. Those that the row does not see are -1.
struct StepKeys {
  int of[2] = {-1, -1};

  ATTNKIT_DEVICE bool any() const { return __any_sync(kAllLanes, (of[0] & of[1]) >= 0); }

  /// One copy of the test's code serves both keys, which shift into their registers.
  template <class Test>
  ATTNKIT_DEVICE void keep_if(Test test) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) *this = {{of[1], of[0] >= 0 && test(of[0]) ? of[0] : -1}};
  }
};

/// Calls `visit(keys)` for every `parts`-th step of the selection's keys within `band`.
template <class Visit>
ATTNKIT_DEVICE void for_each_selected(const Selection& selection, const Divisor& block_size,
                                      Range band, int part, int parts, Visit visit) {
  const int end = band.size() > 0 ? selection.count * block_size : 0, stride = parts * kKeysPerStep;
  const auto fetch = [&](int at) { return at < end ? selection.ids[at / block_size] : -1; };
  int skipped = 0;
  if (band.begin > 0) {
    skipped = selection.blocks_before(band.begin) * block_size;
    if (fetch(skipped) == band.begin / block_size) skipped += band.begin % block_size;
  }
  int at = skipped + part * kKeysPerStep + lane_index();
  // The next step's ids are on their way while this one is visited.
  for (StepKeys ids{{fetch(at), fetch(at + kWarpSize)}};; at += stride) {
    StepKeys keys = ids;
    ids = {{fetch(at + stride), fetch(at + stride + kWarpSize)}};
    bool any_before_end = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = keys.of[half] * block_size + (at + half * kWarpSize) % block_size;
      any_before_end |= key >= 0 && key < band.end;
      keys.of[half] = band.contains(key) ? key : -1;
    }
    if (!__any_sync(kAllLanes, any_before_end)) return;
    visit(keys);
  }
}

/// Calls `visit(keys, viewers)` for each step of the union of a list's tokens. `viewers` has a bit
/// for each token that sees the key.
template <class Visit>
ATTNKIT_DEVICE void for_each_united_step(const Lists& lists, const ListWork& work, Visit visit) {
  const Divisor& block_size = lists.block_sizes[0];
  const int* entry = lists.union_of(work.list);
  const int end = *entry * block_size;
  const auto fetch = [&](int at) { return at < end ? entry[1 + at / block_size] : 0; };
  StepKeys next{{fetch(lane_index()), fetch(lane_index() + kWarpSize)}};
  for (int first = 0; first < end; first += kKeysPerStep) {
    StepKeys keys = next;
    unsigned viewers[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = first + half * kWarpSize + lane_index(), block = keys.of[half];
      next.of[half] = fetch(at + kKeysPerStep);
      const int key = (block >> kMostTokensPerList) * block_size + at % block_size;
      const unsigned in_band = bits_of(lists.mask.band.rows_of(work.sequence, key), work.token);
      viewers[half] =
          key < work.sequence.k_len ? block & in_band & low_bits(kMostTokensPerList) : 0;
      keys.of[half] = viewers[half] != 0 ? key : -1;
    }
    if (keys.any()) visit(keys, viewers);
  }
}

/// A row under one selection, alone or joined with one range of keys.
struct SimpleRow {
  int leaf = -1;  ///< the selection's, if the row is simple
  Range band;     ///< its keys outside this are hidden
  Range regular;

  ATTNKIT_DEVICE SimpleRow(const MaskedRow& row, bool has_regular_keys) : band(row.band()) {
    const MaskProgram& mask = row.mask;
    const int own = mask.leaves[0].is_selection() ? 0 : 1;
    if (mask.step_count == 1 && own == 0) leaf = 0;
    if (mask.step_count != 3 || !mask.leaves[own].is_selection() ||
        mask.leaves[1 - own].is_selection())
      return;
    const Reach other = mask.reach(1 - own, row.sequence, row.head, row.row);
    if (other.has_gaps) return;
    leaf = own;
    if (has_regular_keys) {
      regular = other.keys;
    } else {
      band = other.keys;
    }
  }
};

/// Calls `visit(keys, regular)` for each step of the work's part in which it sees a key.
template <class Visit>
ATTNKIT_DEVICE void for_each_step(const Lists& lists, const ListWork& work, Visit visit) {
  const MaskedRow row{lists.mask, work.sequence, work.head, work.token};
  if (row.band().size() == 0) return;
  const auto visit_any = [&](StepKeys keys, bool regular) {
    if (keys.any()) visit(keys, regular);
  };
  // The loops for the usual masks hold none of the others' code.
  if (const SimpleRow simple(row, lists.has_regular_keys); simple.leaf >= 0) {
    const int stride = lists.parts * kKeysPerStep;
    for (int first = simple.regular.begin + work.part * kKeysPerStep; first < simple.regular.end;
         first += stride) {
      StepKeys keys{{first + lane_index(), first + kWarpSize + lane_index()}};
      for (int& key : keys.of) key = key < simple.regular.end ? key : -1;
      visit(keys, true);
    }
    return for_each_selected(row.selection(simple.leaf), lists.block_sizes[simple.leaf],
                             simple.band, work.part, lists.parts, [&](StepKeys keys) {
                               for (int& key : keys.of)
                                 key = simple.regular.contains(key) ? -1 : key;
                               visit_any(keys, false);
                             });
  }

  int first = lists.has_regular_keys ? row.next_regular(0) : kMaxLength;
  for (int number = 0; first < kMaxLength; first = row.next_regular(first + kKeysPerStep)) {
    if (number++ % lists.parts != work.part) continue;
    StepKeys keys{{first + lane_index(), first + kWarpSize + lane_index()}};
    keys.keep_if([&](int key) {
      return (row.regular_bits(key / kKeysPerWord) >> key % kKeysPerWord & 1) != 0;
    });
    visit_any(keys, true);
  }
#pragma unroll 1
  for (int leaf = 0; leaf < lists.mask.leaf_count(); ++leaf) {
    if (!lists.mask.leaves[leaf].is_selection()) continue;
    for_each_selected(row.selection(leaf), lists.block_sizes[leaf], row.band(), work.part,
                      lists.parts, [&](StepKeys keys) {
                        keys.keep_if([&](int key) { return row.adds(leaf, key); });
                        visit_any(keys, false);
                      });
  }
}

}  // namespace attnkit::gpu
