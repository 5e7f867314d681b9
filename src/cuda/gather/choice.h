// How many tokens share a list, and whether gathering then beats masked tiles.
#pragma once

#include <bit>
#include <cmath>

#include "core/mask/lowering.h"
#include "cuda/gather/lists.h"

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

/// What one step of a kernel works on, and costs.
struct GatherStep {
  int rows;
  int most_tokens = 1;
  double cost = 1;  ///< in masked tiles of the same size
};

/// As many as fit a step's rows, while that leaves enough works for a GPU.
inline int tokens_per_list(const AttentionProblem& problem, const SelectionSizes& sizes,
                           const GatherStep& step) {
  // The backward saves the scores of a whole wave of lists.
  constexpr int kFewestLists = 512, kMostSteps = 512;
  if (!sizes.is_one_selection || problem.k_len() > Unions::kMostBlocks) return 1;
  const std::int64_t queries = std::int64_t{problem.batch()} * problem.q_len();
  const std::int64_t lists = queries * problem.heads() / sizes.heads_per_list;
  const auto most =
      std::min<std::int64_t>({step.most_tokens, step.rows / sizes.heads_per_list,
                              lists / kFewestLists, queries / max_of(problem.sequences(), 1),
                              kMostSteps / max_of<std::int64_t>(sizes.steps, 1)});
  return static_cast<int>(std::bit_floor<std::uint64_t>(max_of<std::int64_t>(most, 1)));
}

inline bool gathers_faster(const AttentionProblem& problem, const GatherStep& step) {
  if (!problem.selects()) return false;
  const SelectionSizes sizes = SelectionSizes::of(problem);
  const Sequence sequence{0, 0, problem.q_len(), 0, problem.k_len()};
  const double in_band = problem.band.keys_of(sequence, problem.q_len() / 2).size();
  // At worst, neighbours select independently.
  const int tokens = tokens_per_list(problem, sizes, step);
  const double selected = min_of(static_cast<double>(sizes.keys) / max_of(in_band, 1.0), 1.0);
  const double gathered = 1 - std::pow(1 - selected, tokens);
  // Few queries leave tiles as empty as they leave a step.
  const double tile_rows = min_of<double>(step.rows, 1.0 * problem.q_len() * sizes.heads_per_list);
  const double rows = tokens * min_of<double>(sizes.heads_per_list, step.rows * step.cost);
  return gathered * step.cost * tile_rows < rows || is_too_sparse_for_tiles(problem);
}

}  // namespace attnkit::gpu
