// One head's state: in the caller's arrays, and in tiles while a piece runs.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/arrays.h"
#include "cpu/kernels.h"

namespace attnkit::cpu::linear {

/// One matrix of an array [count, heads, dim, v_dim], with the same rank.
inline TensorView state_in(const TensorView& states, std::int64_t index, int head) {
  return slice(slice(states, 0, index, index + 1), 1, head, head + 1);
}

inline OptionalTensor state_in(const OptionalTensor& states, std::int64_t index, int head) {
  if (!states) return std::nullopt;
  return state_in(*states, index, head);
}

/// The rows of such a matrix that lie in one band of tiles.
inline ArrayRows band_of(const TensorView& matrix, int band) {
  const int first = band * kTileSize;
  return rows_at(matrix, std::min<int>(kTileSize, matrix.shape[2] - first), matrix.shape[3],
                 [&](int row) {
                   return Index{0, 0, first + row, 0};
                 });
}

/// An absent matrix is zero.
template <class T>
void load_state(const TileKernels<T>& kernels, const OptionalTensor& matrix,
                const StateTiles<T>& state) {
  if (!matrix) {
    std::memset(state.tiles, 0, state.tile_count() * sizeof(Tile<T>));
    return;
  }
  for (int band = 0; band < tiles_for(state.dim); ++band) {
    kernels.load_rows(band_of(*matrix, band), 1, state.band(band));
  }
}

template <class T>
void store_state(const TileKernels<T>& kernels, const StateTiles<T>& state,
                 const TensorView& matrix) {
  for (int band = 0; band < tiles_for(state.dim); ++band) {
    kernels.store_rows(state.band(band), band_of(matrix, band));
  }
}

}  // namespace attnkit::cpu::linear
