// Turns a mask expression into a MaskProgram and the jobs that fill its tables.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "core/attention/problem.h"
#include "core/mask/selection.h"

namespace attnkit {

struct LoweredMask {
  /// Includes the problem's band. Usable once every job has run.
  MaskProgram program;
  std::vector<TableJob> jobs;
  std::vector<SelectionJob> selections;
  /// The tables' size, a multiple of 64.
  std::size_t bytes = 0;
  /// Whether two sequences may see different keys. Packed sequences always may.
  bool varies_by_sequence = false;

  /// Says where the tables are. They hold no address, so they may have been moved.
  void place_at(void* tables);

  /// Makes the program one for tiles, in which each selection is a table of bits in memory from
  /// `allocate(words)`. Returns the jobs that fill those, once the selections' own have run.
  std::vector<SelectionBits> turn_selections_into_bits(
      const AttentionProblem& problem, const std::function<std::uint32_t*(std::int64_t)>& allocate);
};

/// A GPU gathers so many keys at a time.
inline constexpr int kKeysPerStep = 64;

/// What the shapes alone tell of a problem's selections.
struct SelectionSizes {
  std::int64_t keys = 0;             ///< the most that a row selects
  std::int64_t steps = 0;            ///< the same in steps, of which none has two selections
  std::int64_t keys_in_windows = 0;  ///< of those that do not fold into the band
  bool has_regular_keys = false;     ///< see selection.h
  bool is_one_selection = false;     ///< and nothing else but the band
  int heads_per_list = 1;  ///< so many neighbouring heads see the same keys of one KV head

  static SelectionSizes of(const AttentionProblem& problem);
};

/// How many keys the columns of a described kBlocks node reach.
int keys_covered(const Mask::Node& blocks);

/// The tables are in the problem's plan, if it has one. Touches no array, so it serves any device.
LoweredMask lower_mask(const AttentionProblem& problem);

}  // namespace attnkit
