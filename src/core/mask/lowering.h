// Turns a mask expression into a MaskProgram and the jobs that fill its tables.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/attention/problem.h"
#include "core/mask/program.h"
#include "core/mask/tables.h"

namespace attnkit {

struct LoweredMask {
  /// Includes the problem's band. Usable once every job has run.
  MaskProgram program;
  std::vector<TableJob> jobs;
  /// The tables' size, a multiple of 64.
  std::size_t bytes = 0;
  /// Whether two sequences, or two heads, may see different keys. Packed sequences always may.
  bool varies_by_sequence = false;

  /// Says where the tables are. They hold no address, so they may have been moved.
  void place_at(void* tables);
};

/// How many keys the columns of a described kBlocks node reach.
int keys_covered(const Mask::Node& blocks);

/// The tables are in the problem's plan, if it has one. Touches no array, so it serves any device.
LoweredMask lower_mask(const AttentionProblem& problem);

}  // namespace attnkit
