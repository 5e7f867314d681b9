// Whether a selection is sparse enough for gathering to beat masked tiles.
#pragma once

#include "core/mask/lowering.h"

namespace attnkit::gpu {

/// Past this many keys for each selected one, even a gather without tensor cores is about as fast.
/// It also bounds the bits that tiles read a selection as.
inline constexpr int kMostKeysPerSelected = 48;

/// Packed sequences have no length that the host could judge by.
inline bool is_too_sparse_for_tiles(const AttentionProblem& problem) {
  return problem.selects() &&
         (problem.packing ||
          problem.k_len() > kMostKeysPerSelected * SelectionSizes::of(problem).keys);
}

/// A gathered step costs about what a tile of `rows` rows does, however few heads share it.
inline bool gathers_faster(const AttentionProblem& problem, int rows) {
  if (!problem.selects()) return false;
  const SelectionSizes sizes = SelectionSizes::of(problem);
  const Sequence sequence{0, 0, problem.q_len(), 0, problem.k_len()};
  const std::int64_t in_band = problem.band.keys_of(sequence, problem.q_len() / 2).size();
  // Few queries leave tiles as empty as they leave a step.
  const std::int64_t tile_rows =
      min_of<std::int64_t>(rows, std::int64_t{problem.q_len()} * rows / 64 * sizes.heads_per_list);
  return in_band * min_of(sizes.heads_per_list, rows) > sizes.keys * tile_rows ||
         is_too_sparse_for_tiles(problem);
}

}  // namespace attnkit::gpu
