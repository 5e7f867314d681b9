// What the drivers do to whole tiles of sums, between the products.
#pragma once

#include "cpu/simd/products.h"

namespace attnkit::cpu::ATTNKIT_ISA {

template <class T>
void scale_columns(Tile<T>* columns, int count, int dim, const PerRow<T>& factors) {
  for (int part = 0; part < tiles_for(dim); ++part) {
    for_each_vector<T>({part_of(dim, part), count}, [&](int d, int row) {
      T* at = &columns[part].at[d][row];
      store(at, load(at) * load(&factors.at[row]));
    });
  }
}

template <class T>
void carry(Tile<T>& sums, const Extent& extent, Tile<T>& totals) {
  for_each_vector<T>(extent, [&](int key, int row) {
    const Vec<T> sum = load(&sums.at[key][row]), before = load(&totals.at[key][row]);
    const Vec<T> total = before + sum;
    store(&totals.at[key][row], total);
    // An infinite total has no error to keep, and would make NaN of it.
    store(&sums.at[key][row], total * 0 == 0 ? sum - (total - before) : Vec<T>{});
  });
}

template <class T>
bool is_finite(const Tile<T>& tile, const Extent& extent) {
  const Vec<T> lanes = lane_numbers<T>();
  Bits<T> found{};
  for (int row = 0; row < extent.rows; row += kLanes<T>) {
    Bits<T> nans{};
    for (int key = extent.keys.begin; key < extent.keys.end; ++key) {
      nans |= bits_as<Bits<T>>(load(&tile.at[key][row]) * 0);
    }
    found |= lanes < static_cast<T>(extent.rows - row) ? nans : Bits<T>{};
  }
  // Of a finite number times 0, only the sign is left.
  for (int lane = 1; lane < kLanes<T>; ++lane) found[0] |= found[lane];
  return found[0] << 1 == 0;
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
