// A mask as kernels read it: a postfix expression over leaves, evaluated for one query row and
// 32 keys (or 32 cells of keys) at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "attnkit/mask.h"
#include "core/mask/leaf.h"

namespace attnkit {

/// Rows must be inside their sequence. Keys past its end are never visible.
struct MaskProgram {
  enum class Step : std::uint8_t { kLeaf, kBoth, kEither };

  /// Intersects with the expression.
  Band band;
  int step_count = 0;
  /// The deeper operand of each operator comes first, so the stack stays within five values.
  Step steps[2 * Mask::kMaxLeaves - 1] = {};
  /// In the order of the kLeaf steps.
  std::array<MaskLeaf, Mask::kMaxLeaves> leaves{};

  /// Most masks are one range for each row, or two, which are far quicker to read than to
  /// `evaluate`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool is_one_range() const {
    return step_count == 1 && !leaves[0].has_bit_rows();
  }
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool is_two_ranges() const {
    return step_count == 3 && !leaves[0].has_bit_rows() && !leaves[1].has_bit_rows();
  }

  [[nodiscard]] bool varies_by_head() const {
    return std::ranges::any_of(leaves, [](const MaskLeaf& leaf) { return leaf.head_stride != 0; });
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int leaf_count() const { return (step_count + 1) / 2; }

  /// One leaf's range within the band. A row whose range has gaps must ask for its `bits` after
  /// all.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Reach reach(int leaf, const Sequence& sequence, int head,
                                                int row) const {
    const Reach own = leaves[leaf].reach(sequence, head, row);
    const Range within = band.keys_of(sequence, row);
    return {{max_of(own.keys.begin, within.begin), min_of(own.keys.end, within.end)}, own.has_gaps};
  }

  /// Bit n says whether `row` sees key `32 * word + n`.
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t bits(const Sequence& sequence, int head, int row,
                                                       int word) const {
    // The band comes last, which spares a kernel's main loop a register.
    const std::uint32_t keys =
        evaluate(~0U, [&](const MaskLeaf& leaf) { return leaf.bits(sequence, head, row, word); });
    return keys & bits_of(band.keys_of(sequence, row), word * kKeysPerWord);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Coverage coverage(const Sequence& sequence, int head, int row,
                                                      int first_cell) const {
    return evaluate(
        coverage_of(band.keys_of(sequence, row), first_cell),
        [&](const MaskLeaf& leaf) { return leaf.coverage(sequence, head, row, first_cell); });
  }

  /// The row sees nothing from `key` up to the result, which is kMaxLength if it sees no more. That
  /// lets a walk skip hidden keys in time that does not depend on their number.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int next_visible(const Sequence& sequence, int head, int row,
                                                     int key) const {
    const Range within = band.keys_of(sequence, row);
    const Bound next = evaluate(Bound{key}, [&](const MaskLeaf& leaf) {
      return Bound{leaf.next_visible(sequence, head, row, key)};
    });
    return within.first_from(next.key);
  }

  /// The expression over any `Value` with & and |, intersected with `within`.
  template <class Value, class ReadLeaf>
  ATTNKIT_HOST_DEVICE Value evaluate(Value within, ReadLeaf read_leaf) const {
    // The stack shifts instead of being indexed, which keeps it in a GPU thread's registers.
    static_assert(Mask::kMaxLeaves < 32);
    Value top = within, second{}, third{}, fourth{}, fifth{};
    const MaskLeaf* leaf = leaves.data();
    for (int at = 0; at < step_count; ++at) {
      if (steps[at] == Step::kLeaf) {
        fifth = fourth, fourth = third, third = second, second = top;
        top = read_leaf(*leaf++);
      } else {
        top = steps[at] == Step::kBoth ? top & second : top | second;
        second = third, third = fourth, fourth = fifth;
      }
    }
    return top & within;
  }

  /// No key before this one is visible.
  struct Bound {
    int key = 0;

    ATTNKIT_HOST_DEVICE Bound operator&(Bound b) const { return {max_of(key, b.key)}; }
    ATTNKIT_HOST_DEVICE Bound operator|(Bound b) const { return {min_of(key, b.key)}; }
  };
};

}  // namespace attnkit
