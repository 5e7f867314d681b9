// Where a call's keys and values lie: in plain arrays, or in the pages of a cache.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/cache/problem.h"
#include "cpu/schedule.h"

namespace attnkit::cpu {

/// Up to 64 keys of a sequence: those from `first` on, or those that are listed.
struct KeyList {
  int first = 0, count = 0;
  const int* listed = nullptr;

  [[nodiscard]] int operator[](int place) const {
    return listed != nullptr ? listed[place] : first + place;
  }

  [[nodiscard]] KeyList at_most(int most) const { return {first, min_of(count, most), listed}; }

  /// Calls `visit(run, origin)` for runs of `places` whose keys are `origin + place`.
  template <class Visit>
  void for_each_run(Range places, Visit visit) const {
    if (listed == nullptr) return visit(places, first);
    for (int begin = places.begin, end = begin; begin < places.end; begin = end) {
      const int origin = listed[begin] - begin;
      while (end < places.end && listed[end] == origin + end) ++end;
      visit(Range{begin, end}, origin);
    }
  }
};

/// The keys of one tile.
struct TileKeys {
  KeyList keys;
  std::uint64_t seen = 0;  ///< bit n says whether any row sees the nth
  KeyList next;            ///< the next tile's, to prefetch
};

/// The keys, or the values.
class KeyArray {
 public:
  /// `array` is [pages, page_size, kv_heads, dim]. A plain array has a page for each batch entry.
  explicit KeyArray(const TensorView& array, const std::optional<CacheIndex>& index = {},
                    const CacheScale& scale = {})
      : array_(array), index_(index), scale_(scale) {}

  [[nodiscard]] const TensorView& view() const { return array_; }

  /// What a stored element is multiplied by.
  [[nodiscard]] float scale(int kv_head) const;

  /// Where a cached token's first KV head starts, or null if the table names no page for it.
  [[nodiscard]] std::byte* slot(const Sequence& sequence, int key) const;

  /// The keys that are not seen are null and read as zeros.
  [[nodiscard]] ArrayRows rows(const Unit& unit, const TileKeys& tile) const;

  /// Lists only the seen keys, of which there is at least one, then the start of the next tile.
  [[nodiscard]] CellInPlace in_place(const Unit& unit, const TileKeys& tile) const;

 private:
  /// Writes where the unit's first KV head starts in each of `keys`, or null as `slot` gives it.
  void locate(const Unit& unit, const KeyList& keys, std::byte** starts) const;

  [[nodiscard]] std::int64_t stride_bytes(int axis) const {
    return array_.strides[axis] * size_of(array_.dtype);
  }

  TensorView array_;
  std::optional<CacheIndex> index_;
  CacheScale scale_;
};

struct KeySource {
  explicit KeySource(const AttentionProblem& problem);
  explicit KeySource(const CacheProblem& problem);

  KeyArray k, v;
  /// A cache's sequences include their new tokens.
  std::vector<Sequence> sequences;
  Gathering gathering;
  bool scaled_rows = false;  ///< as in `CacheProblem`
};

}  // namespace attnkit::cpu
