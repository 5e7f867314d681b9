// What the drivers do to whole tiles of sums, between the products.
#pragma once

#include "cpu/simd/products.h"

namespace attnkit::cpu::ATTNKIT_ISA {

/// As `for_each_vector`, in the order of memory: totals have seldom stayed in the nearest cache.
template <class T, class Visit>
ATTNKIT_INLINE void in_memory_order(Extent extent, Visit visit) {
  for (int key = extent.keys.begin; key < extent.keys.end; ++key) {
    for (int row = 0; row < extent.rows; row += kLanes<T>) visit(key, row);
  }
}

template <class T>
void scale_columns(Tile<T>* columns, int count, int dim, const PerRow<T>& factors) {
  for (int part = 0; part < tiles_for(dim); ++part) {
    in_memory_order<T>({part_of(dim, part), count}, [&](int d, int row) {
      T* at = &columns[part].at[d][row];
      store(at, load(at) * load(&factors.at[row]));
    });
  }
}

template <class T>
void carry(Tile<T>& sums, const Extent& extent, Tile<T>& totals) {
  in_memory_order<T>(extent, [&](int key, int row) {
    const Vec<T> sum = load(&sums.at[key][row]), before = load(&totals.at[key][row]);
    const Vec<T> total = before + sum;
    store(&totals.at[key][row], total);
    // An infinite total has no error to keep, and would make NaN of it.
    store(&sums.at[key][row], total * 0 == 0 ? sum - (total - before) : Vec<T>{});
  });
}

/// Only a finite number times 0 is 0.
template <class T>
bool is_finite(const Tile<T>& tile, const Extent& extent) {
  const auto [keys, rows] = extent;
  Vec<T> found{};
  for (int row = 0; row < rows; row += kLanes<T>) {
    // Several chains hide the latency of each sum.
    constexpr int kChains = 8;
    Vec<T> chains[kChains] = {};
    int key = keys.begin;
    for (; key + kChains <= keys.end; key += kChains) {
      unrolled<kChains>([&](int at) { chains[at] += load(&tile.at[key + at][row]) * 0; });
    }
    for (; key < keys.end; ++key) chains[0] += load(&tile.at[key][row]) * 0;
    unrolled<kChains - 1>([&](int at) { chains[at + 1] += chains[at]; });
    found += lane_numbers<T>() < static_cast<T>(rows - row) ? chains[kChains - 1] : Vec<T>{};
  }
  bool finite = true;
  for (int lane = 0; lane < kLanes<T>; ++lane) finite &= found[lane] == 0;
  return finite;
}

template <class T>
void add_rectified(const Tile<T>& tile, const Extent& extent, const PerRow<T>& weights, T* sums) {
  for (int j = 0; j < extent.rows; j += kLanes<T>) {
    Vec<T> sum = load(sums + j);
    for (int i = extent.keys.begin; i < extent.keys.end; ++i) {
      sum += weights.at[i] * max(Vec<T>{}, load(&tile.at[i][j]));
    }
    store(sums + j, sum);
  }
}

template <class T>
void add_up_keys(const Tile<T>& tile, const Extent& extent, PerRow<double>& sums) {
  // So many are summed apart, or a heavy key would round away the faint ones after it.
  constexpr int kKeysPerSum = 8;
  const auto [keys, rows] = extent;
  for (int row = 0; row < rows; row += kLanes<T>) {
    Vec<T> sum{};
    for (int first = keys.begin; first < keys.end; first += kKeysPerSum) {
      Vec<T> part{};
      for (int key = first; key < min_of(first + kKeysPerSum, keys.end); ++key) {
        part += load(&tile.at[key][row]);
      }
      sum += part;
    }
    for (int lane = 0; lane < kLanes<T>; ++lane) sums.at[row + lane] += sum[lane];
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
