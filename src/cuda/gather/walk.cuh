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

  ATTNKIT_DEVICE static StepKeys from(int first) {
    return {{first + lane_index(), first + kWarpSize + lane_index()}};
  }

  ATTNKIT_DEVICE bool any() const { return __any_sync(kAllLanes, (of[0] & of[1]) >= 0); }

  /// One copy of the test's code serves both keys, which shift into their registers.
  template <class Test>
  ATTNKIT_DEVICE void keep_if(Test test) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) *this = {{of[1], of[0] >= 0 && test(of[0]) ? of[0] : -1}};
  }
};

/// Every `parts`-th step of a selection's keys within a band.
class SelectedSteps {
 public:
  SelectedSteps() = default;

  ATTNKIT_DEVICE SelectedSteps(const Selection& selection, const Divisor& block_size, Range band,
                               int part)
      : ids_(selection.ids), end_(band.size() > 0 ? selection.count * block_size : 0) {
    if (band.begin > 0) {
      at_ = selection.blocks_before(band.begin) * block_size;
      if (id_at(at_, block_size) == band.begin / block_size) at_ += band.begin % block_size;
    }
    at_ += part * kKeysPerStep + lane_index();
    fetch(block_size);
  }

  /// False past the last. The next step's ids are on their way while this one is used.
  ATTNKIT_DEVICE bool next(StepKeys& keys, const Divisor& block_size, Range band, int parts) {
    const int at = at_;
    keys = fetched_;
    at_ += parts * kKeysPerStep;
    fetch(block_size);
    bool any_before_end = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = keys.of[half] * block_size + (at + half * kWarpSize) % block_size;
      any_before_end |= key >= 0 && key < band.end;
      keys.of[half] = band.contains(key) ? key : -1;
    }
    return __any_sync(kAllLanes, any_before_end);
  }

 private:
  ATTNKIT_DEVICE int id_at(int at, const Divisor& block_size) const {
    return at < end_ ? ids_[at / block_size] : -1;
  }

  ATTNKIT_DEVICE void fetch(const Divisor& block_size) {
    fetched_ = {{id_at(at_, block_size), id_at(at_ + kWarpSize, block_size)}};
  }

  const int* ids_ = nullptr;
  int end_ = 0, at_ = 0;
  StepKeys fetched_;
};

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
    if (band.size() == 0) return;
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

/// The steps of a work's part in which it sees a key.
class ListWalk {
 public:
  ATTNKIT_DEVICE ListWalk(const Lists& lists, const ListWork& work)
      : lists_(lists), work_(work), simple_(row(), lists.has_regular_keys) {
    if (is_simple()) first_ = simple_.regular.begin + (work.part - lists.parts) * kKeysPerStep;
  }

  /// False past the last.
  ATTNKIT_DEVICE bool next(StepKeys& keys) {
    if (simple_.band.size() == 0) return false;
#pragma unroll 1
    for (;;) {
      if (leaf_ < 0 ? next_regular(keys, is_simple()) : next_selected(keys, is_simple())) {
        if (keys.any()) return true;
      } else if (!start_next_selection()) {
        return false;
      }
    }
  }

  /// Calls `visit(keys, regular)` from a loop for each kind of step. That is faster than `next`,
  /// and takes fewer registers, but makes four copies of `visit`.
  template <class Visit>
  ATTNKIT_DEVICE void for_each(Visit visit) {
    if (simple_.band.size() == 0) return;
    StepKeys keys;
    const auto visit_selected = [&](bool simple) {
      while (next_selected(keys, simple)) {
        if (keys.any()) visit(keys, false);
      }
    };
    if (is_simple()) {
      while (next_regular(keys, true)) visit(keys, true);
      start_selection(simple_.leaf);
      return visit_selected(true);
    }
    while (next_regular(keys, false)) {
      if (keys.any()) visit(keys, true);
    }
#pragma unroll 1
    while (start_next_selection()) visit_selected(false);
  }

 private:
  ATTNKIT_DEVICE MaskedRow row() const {
    return {lists_.mask, work_.sequence, work_.head, work_.token};
  }

  ATTNKIT_DEVICE bool is_simple() const { return simple_.leaf >= 0; }

  ATTNKIT_DEVICE bool next_regular(StepKeys& keys, bool simple) {
    if (simple) [[likely]] {
      first_ += lists_.parts * kKeysPerStep;
      keys = StepKeys::from(first_);
      for (int& key : keys.of) key = key < simple_.regular.end ? key : -1;
      return first_ < simple_.regular.end;
    }
    if (!lists_.has_regular_keys) return false;
#pragma unroll 1
    for (int left = first_ < 0 ? work_.part + 1 : int{lists_.parts}; left > 0; --left) {
      first_ = row().next_regular(first_ + kKeysPerStep);
      if (first_ >= kMaxLength) return false;
    }
    keys = StepKeys::from(first_);
    keys.keep_if([&](int key) {
      return (row().regular_bits(key / kKeysPerWord) >> key % kKeysPerWord & 1) != 0;
    });
    return true;
  }

  ATTNKIT_DEVICE bool next_selected(StepKeys& keys, bool simple) {
    if (!selected_.next(keys, lists_.block_sizes[leaf_], simple_.band, lists_.parts)) return false;
    if (simple) [[likely]] {
      for (int& key : keys.of) key = simple_.regular.contains(key) ? -1 : key;
    } else {
      keys.keep_if([&](int key) { return row().adds(leaf_, key); });
    }
    return true;
  }

  ATTNKIT_DEVICE void start_selection(int leaf) {
    leaf_ = leaf;
    selected_ = {row().selection(leaf), lists_.block_sizes[leaf], simple_.band, work_.part};
  }

  ATTNKIT_DEVICE bool start_next_selection() {
    int leaf = leaf_ + 1;
#pragma unroll 1
    while (leaf < lists_.mask.leaf_count() && !lists_.mask.leaves[leaf].is_selection()) ++leaf;
    if (leaf == lists_.mask.leaf_count()) return false;
    start_selection(leaf);
    return true;
  }

  const Lists& lists_;
  const ListWork& work_;
  SimpleRow simple_;
  int leaf_ = -1;
  int first_ = -kKeysPerStep;  // of the regular keys' latest step
  SelectedSteps selected_;
};

}  // namespace attnkit::gpu
