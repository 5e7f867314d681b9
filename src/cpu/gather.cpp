#include "cpu/gather.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/mask/lowering.h"

namespace attnkit::cpu {
namespace {

/// No row sees more keys than this.
struct Width {
  int keys = 0;

  Width operator&(Width b) const { return {std::min(keys, b.keys)}; }
  Width operator|(Width b) const { return {std::min(keys + b.keys, kMaxLength)}; }
};

Width width_of(const Band& band) { return {std::clamp(band.high - band.low + 1, 0, kMaxLength)}; }

int most_visible_keys(const AttentionProblem& problem) {
  const LoweredMask mask = lower_mask(problem);
  const SelectionJob* job = mask.selections.data();
  const auto of_leaf = [&](const MaskLeaf& leaf) -> Width {
    if (leaf.kind <= MaskLeaf::Kind::kTopLeftBand) return width_of(leaf.band);
    if (!leaf.is_selection()) return {kMaxLength};
    return {clamp_index(std::int64_t{job++->capacity()} * leaf.keys_per_block, kMaxLength)};
  };
  return mask.program.evaluate(width_of(problem.band) & Width{problem.k_len()}, of_leaf).keys;
}

/// Of one score, where so many rows share the loading of each key.
double relative_cost(std::int64_t rows) {
  constexpr double kGatherCostInRows = 12;
  return 1 + kGatherCostInRows / static_cast<double>(std::max<std::int64_t>(rows, 1));
}

/// What is left of a selection on a row's way along the keys.
struct SelectionCursor {
  Selection left;

  /// Its first key from `key` on.
  int advance(int key) {
    for (; left.count > 0; ++left.ids, --left.count) {
      const int begin = *left.ids * left.block_size;
      if (begin + left.block_size > key) return std::max(begin, key);
    }
    return kMaxLength;
  }

  /// As `Selection::bits`, for the keys from the last `advance` on.
  [[nodiscard]] std::uint32_t bits(int word) const { return left.bits_from(0, word); }
};

}  // namespace

Gathering gathering_of(const AttentionProblem& problem, bool may_take_tiles) {
  if (!problem.selects()) return {};
  if (problem.heads() == 0) return {.heads_per_list = 1};
  const SelectionSizes sizes = SelectionSizes::of(problem);
  const Gathering gathering{sizes.heads_per_list, most_visible_keys(problem)};
  // Tiles need a bit for every key.
  constexpr int kMostBitsPerSelectedKey = 16;
  if (!may_take_tiles || problem.k_len() > kMostBitsPerSelectedKey * sizes.keys) return gathering;
  const std::int64_t rows = std::int64_t{problem.q_len()} * (problem.heads() / problem.kv_heads());
  const Sequence sequence{.q_len = problem.q_len(), .k_len = problem.k_len()};
  const int in_band = problem.band.keys_of(sequence, sequence.q_len / 2).size();
  const double in_tiles = std::min(sequence.k_len, in_band + kTileSize) * relative_cost(rows);
  const double gathered =
      std::min(gathering.most_keys, in_band) * relative_cost(gathering.heads_per_list);
  return in_tiles < gathered ? Gathering{} : gathering;
}

std::span<const int> KeyLister::visible_keys(const MaskedRow& row, Strip strip) {
  const MaskProgram& mask = row.mask;
  std::array<SelectionCursor, Mask::kMaxLeaves> cursors;
  for (int leaf = 0; leaf < mask.leaf_count(); ++leaf) {
    if (mask.leaves[leaf].is_selection()) cursors[leaf] = {row.selection(leaf)};
  }
  const auto cursor_of = [&](const MaskLeaf& leaf) -> auto& {
    return cursors[&leaf - mask.leaves.data()];
  };
  const auto skip_hidden = [&](int key) {
    using Bound = MaskProgram::Bound;
    const auto of_leaf = [&](const MaskLeaf& leaf) {
      return Bound{leaf.is_selection() ? cursor_of(leaf).advance(key)
                                       : leaf.next_visible(row.sequence, row.head, row.row, key)};
    };
    return mask.evaluate(Bound{key}, of_leaf).key;
  };

  const Range band = row.band();
  int* end = keys_.get();
  for (int key = band.begin; key < band.end && (key = skip_hidden(key)) < band.end;) {
    const int word = key / kKeysPerWord, first = word * kKeysPerWord;
    key = first + kKeysPerWord;
    if (strip.count > 1 && !strip.owns(first / kTileSize)) continue;
    std::uint32_t seen = mask.evaluate(bits_of(band, first), [&](const MaskLeaf& leaf) {
      return leaf.is_selection() ? cursor_of(leaf).bits(word)
                                 : leaf.bits(row.sequence, row.head, row.row, word);
    });
    for (; seen != 0; seen &= seen - 1) *end++ = first + std::countr_zero(seen);
  }
  return {keys_.get(), end};
}

}  // namespace attnkit::cpu
