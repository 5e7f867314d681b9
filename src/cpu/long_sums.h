// Keeps a panel's sums over very many keys accurate. A running sum that holds one heavy key's term
// would round away those of faint keys, so every few tiles it moves into a total and starts again.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/schedule.h"
#include "cpu/tile_sets.h"

namespace attnkit::cpu {

/// The totals behind the running sums of each panel of a block. Only the constructor allocates.
template <class T>
class LongSums {
 public:
  /// The results will be rounded to `dtype`.
  LongSums(const TileKernels<T>& kernels, DType dtype, int max_panels, int dim)
      : kernels_(kernels),
        is_tight_(size_of(dtype) == sizeof(float) && sizeof(T) == sizeof(float)),
        panels_(max_panels),
        totals_(max_panels, dim) {}

  void start(const Unit& unit) {
    // Products that read in place add to their sums several times for each tile.
    constexpr int kTilesInPlace = 4, kTiles = 16, kTilesWithBitsToSpare = 256;
    period_ = !is_tight_ ? kTilesWithBitsToSpare : unit.in_place ? kTilesInPlace : kTiles;
    std::ranges::fill(panels_, PanelState{});
  }

  /// Counts a tile that is about to be added. Returns whether to `settle` first.
  bool is_due(int panel) { return ++panels_[panel].tiles > period_; }

  [[nodiscard]] bool has_total(int panel) const { return panels_[panel].has_total; }

  /// Moves `running` into the panel's total, but for the rounding error of that addition.
  void settle(int panel, const Vectors<T>& running) {
    if (!has_total(panel)) totals_.clear(panel, 1);
    panels_[panel] = {.tiles = 1, .has_total = true};
    for (int part = 0; part < running.parts(); ++part) {
      kernels_.carry(running.tiles[part], running.extent(part), totals_[panel][part]);
    }
  }

  /// Scales the total behind `running`.
  void rescale(int panel, Vectors<T> running, const PerRow<T>& factors) const {
    running.tiles = totals_[panel];
    if (has_total(panel)) running.scale(kernels_, factors);
  }

  /// Leaves the whole sum in `running`.
  void finish(int panel, const Vectors<T>& running) const {
    for (int part = 0; has_total(panel) && part < running.parts(); ++part) {
      kernels_.add(running.tiles[part], running.extent(part), totals_[panel][part]);
    }
  }

 private:
  struct PanelState {
    int tiles = 0;  ///< in the running sum
    bool has_total = false;
  };

  const TileKernels<T>& kernels_;
  bool is_tight_;  ///< whether the results keep every bit of the sums
  int period_ = 0;
  std::vector<PanelState> panels_;
  TileSets<T> totals_;
};

}  // namespace attnkit::cpu
