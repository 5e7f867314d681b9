// Widens a tile's worth of ScaledRows to bf16, in which every product can read them.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/cache/problem.h"
#include "cpu/tile_sets.h"

namespace attnkit::cpu {

/// Only the constructor allocates.
template <class T>
class WidenedRows {
 public:
  explicit WidenedRows(const TileKernels<T>& kernels)
      : kernels_(kernels),
        latents_(1, ScaledRow::kRank),
        rows_(allocate<std::byte>(std::int64_t{kTileSize} * kRowBytes)) {}

  void fill(ArrayRows stored) {
    stored.length = ScaledRow::kRank;
    kernels_.load_rows(stored, 1, latents_[0]);
    for (int run = 0; run < ScaledRow::kRank / ScaledRow::kColumnsPerScale; ++run) {
      PerRow<T> scales = for_every_row(T{1});
      for (int row = 0; row < stored.count; ++row) {
        if (stored.starts[row] == nullptr) continue;
        scales.at[row] =
            read_real<T>(stored.starts[row] + ScaledRow::kScalesAt, DType::kFloat32, run);
      }
      kernels_.scale_rows(latents_[0] + run * ScaledRow::kColumnsPerScale / kTileSize, stored.count,
                          ScaledRow::kColumnsPerScale, scales);
    }
    kernels_.store_rows(latents_[0], in_place_of(stored));
    for (int row = 0; row < stored.count; ++row) {
      if (stored.starts[row] == nullptr) continue;
      std::memcpy(start_of(row) + kRowBytes - kRopeBytes, stored.starts[row] + ScaledRow::kRopeAt,
                  kRopeBytes);
    }
  }

  /// These take the keys or the values of the rows that it was filled with.
  [[nodiscard]] ArrayRows in_place_of(ArrayRows rows) const {
    rows.dtype = DType::kBFloat16;
    for (int row = 0; row < rows.count; ++row) {
      if (rows.starts[row] != nullptr) rows.starts[row] = start_of(row);
    }
    return rows;
  }

  [[nodiscard]] CellInPlace in_place_of(CellInPlace cell) const {
    cell.dtype = DType::kBFloat16;
    std::ranges::fill(cell.starts, start_of(cell.keys[0]));
    for (int at = 0; at < cell.count; ++at) cell.starts[at] = start_of(cell.keys[at]);
    return cell;
  }

 private:
  static constexpr int kRopeBytes = ScaledRow::kBytes - ScaledRow::kRopeAt;
  static constexpr int kRowBytes = 2 * ScaledRow::kRank + kRopeBytes;

  [[nodiscard]] std::byte* start_of(std::int64_t row) const {
    return rows_.get() + row * kRowBytes;
  }

  const TileKernels<T>& kernels_;
  TileSets<T> latents_;
  Buffer<std::byte> rows_;
};

}  // namespace attnkit::cpu
