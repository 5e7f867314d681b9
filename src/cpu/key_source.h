// Where a call's keys and values lie: in plain arrays, or in the pages of a cache.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/cache/problem.h"
#include "cpu/schedule.h"

namespace attnkit::cpu {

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

  /// Bit n of `seen` stands for the cell's nth key. The others are null and read as zeros.
  [[nodiscard]] ArrayRows rows(const Unit& unit, int cell, std::uint64_t seen) const;

  /// Lists only the `seen` keys, of which there is at least one, then the start of `next_cell`.
  [[nodiscard]] CellInPlace in_place(const Unit& unit, int cell, std::uint64_t seen,
                                     int next_cell) const;

 private:
  /// Writes where the unit's first KV head starts in each of `keys`, or null as `slot` gives it.
  void locate(const Unit& unit, Range keys, std::byte** starts) const;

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
};

}  // namespace attnkit::cpu
