// Asks the mask which keys a panel sees. That costs so little beside the products that the CPU
// stores no tile plan: its plan is just the mask's tables.
#pragma once

#include "core/mask_program.h"
#include "cpu/panel.h"

namespace attnkit::cpu {

void fill_mask_tables(const AttentionProblem& problem, void* tables, const Context& context);

/// A problem's mask, over the caller's plan or over tables of its own.
class PlannedMask {
 public:
  PlannedMask(const AttentionProblem& problem, const Context& context);

  [[nodiscard]] const MaskProgram& program() const { return program_; }

 private:
  Buffer<std::byte> tables_;
  MaskProgram program_;
};

/// How many cells one Coverage describes.
inline constexpr int kCellsPerCoverage = 32;

/// The cells that the band leaves to the rows from one panel to another.
Range cells_in_band(const Band& band, const Panel& first, const Panel& last);

/// Which cells from `first_cell` on some row may see, and which every row sees whole.
Coverage coverage_of(const MaskProgram& mask, const Panel& panel, int first_cell);

struct SeenKeys {
  Range keys;           ///< from the first to the last that any row sees, within the cell
  bool by_all = false;  ///< whether every row sees all of those
};

SeenKeys find_visible_keys(const MaskProgram& mask, const Panel& panel, int cell,
                           VisibleKeys& visible);

}  // namespace attnkit::cpu
