// Asks the mask which keys a panel sees. That costs so little beside the products that the CPU
// stores no tile plan: its plan is just the mask's tables.
#pragma once

#include "core/mask/lowering.h"
#include "cpu/panel.h"

namespace attnkit::cpu {

void fill_mask_tables(const LoweredMask& mask, const Context& context);

/// A problem's mask, over the caller's plan or over tables of its own. Its selections stay lists if
/// the call gathers, and otherwise become bits.
class PlannedMask {
 public:
  PlannedMask(const AttentionProblem& problem, const Context& context,
              const Gathering& gathering = {});

  [[nodiscard]] const MaskProgram& program() const { return program_; }
  [[nodiscard]] bool varies_by_head() const { return program_.varies_by_head(); }

 private:
  Buffer<std::byte> tables_;
  std::vector<Buffer<std::uint32_t>> bits_;
  MaskProgram program_;
};

/// The cells that the band leaves to the rows from one panel to another.
Range cells_in_band(const Band& band, const Panel& first, const Panel& last);

/// The row sees none of `keys` before the result, which is `keys.end` if it sees none at all.
int skip_hidden_keys(const MaskProgram& mask, const Sequence& sequence, int head, int row,
                     Range keys);

/// What a panel sees of 32 cells at a time, on its way along the keys.
struct Survey {
  Coverage coverage;  ///< which of them some row may see, and which every row sees whole
  int next_cell = 0;  ///< it lies after them, and no row sees a cell in between

  /// Moves on to the first 32 of `cells`.
  void advance(const MaskProgram& mask, const Panel& panel, Range cells);
};

struct SeenKeys {
  std::uint64_t by_any = 0;  ///< bit n stands for the cell's nth key
  Range keys;                ///< from the first of those to the last
  bool by_all = false;       ///< whether every row sees that whole range
};

inline constexpr SeenKeys kWholeCell{~std::uint64_t{0}, {0, kTileSize}, true};

SeenKeys find_visible_keys(const MaskProgram& mask, const Panel& panel, int cell,
                           VisibleKeys& visible);

}  // namespace attnkit::cpu
