// The two products for a few queries. Lanes lie along the head dimension, so none idles, and keys
// and values go straight from the caller's arrays into registers.
#pragma once

#include "cpu/simd/row_readers.h"

namespace attnkit::cpu::ATTNKIT_ISA {

/// Lanes with bit `kSpan` clear sum a pair of `a`'s lanes, and the others a pair of `b`'s.
template <int kSpan, class V, int... kLane>
ATTNKIT_INLINE V fold(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr int kCount = sizeof...(kLane);
  return __builtin_shufflevector(a, b, (kLane + (kLane & kSpan ? kCount : 0))...) +
         __builtin_shufflevector(a, b, ((kLane ^ kSpan) + (kLane & kSpan ? kCount : 0))...);
}

/// Leaves the sum of the lanes of `vectors[n]` in lane `n * kLanes<T> / kCount`. Each sum rounds
/// in the same order whatever `n` and `kCount` are.
template <class T, int kCount, int kSpan = kLanes<T> / 2>
ATTNKIT_INLINE Vec<T> sum_lanes(Vec<T>* vectors) {
  if constexpr (kSpan == 0) {
    return vectors[0];
  } else {
    constexpr int kLeft = max_of(kCount / 2, 1);
    unrolled<kLeft>([&](int at) ATTNKIT_INLINE_LAMBDA {
      vectors[at] = fold<kSpan>(vectors[at], vectors[at + kCount / 2],
                                std::make_integer_sequence<int, kLanes<T>>{});
    });
    return sum_lanes<T, kLeft, kSpan / 2>(vectors);
  }
}

/// Up to kKeysAhead keys of one KV head, against some of that head's query rows.
struct Patch {
  Range keys;
  std::int64_t offset;  ///< of the head, in bytes
  int row;
  bool prefetches;
};

template <int kRows, class Product>
ATTNKIT_INLINE void run_rows(const Product& product, Patch patch, int end_row) {
  for (; patch.row + kRows <= end_row; patch.row += kRows, patch.prefetches = false) {
    product.template run<kRows>(patch);
  }
  if constexpr (kRows > 1) run_rows<kRows / 2>(product, patch, end_row);
}

/// Takes every head through a few keys before going on, since a token's heads usually lie side by
/// side: one head at a time, memory gives less than half its bandwidth.
template <class Product>
ATTNKIT_INLINE void for_each_patch(const CellInPlace& cell, const Product& product) {
  for (int first = 0; first < cell.count; first += kKeysAhead) {
    const Range keys{first, min_of(first + kKeysAhead, cell.count)};
    for (int head = 0, row = 0; head < cell.heads; ++head, row += cell.rows_per_head) {
      run_rows<4>(product, {keys, head * cell.head_bytes, row, true}, row + cell.rows_per_head);
    }
  }
}

template <class T, class Reader>
struct DotInPlace {
  const CellInPlace& cell;
  const Tile<T>* queries;
  Tile<T>& scores;
  Reader reader;

  template <int kRows>
  void run(Patch patch) const {
    constexpr int kKeys = min_of(kRegisters / 2 / kRows, 4);
    for (int first = patch.keys.begin; first < patch.keys.end; first += kKeys) {
      block<kRows, kKeys>(patch, first);
    }
  }

 private:
  template <int kRows, int kKeys>
  ATTNKIT_INLINE void block(const Patch& patch, int first) const {
    // A short block repeats its last key.
    const auto key_at = [&](int n) { return min_of(first + n, patch.keys.end - 1); };
    const std::byte *keys[kKeys], *ahead[kKeys];
    unrolled<kKeys>([&](int n) ATTNKIT_INLINE_LAMBDA {
      keys[n] = cell.starts[key_at(n)] + patch.offset;
      ahead[n] = cell.starts[key_at(n) + kKeysAhead] + patch.offset;
    });

    Vec<T> sums[kKeys * kRows] = {};
    const auto add_products = [&](unsigned d, auto is_tail) ATTNKIT_INLINE_LAMBDA {
      const T* query = &queries[d / kTileSize].at[patch.row][d % kTileSize];
      if (patch.prefetches && Reader::starts_line(d)) {
        unrolled<kKeys>([&](int n) ATTNKIT_INLINE_LAMBDA { Reader::prefetch(ahead[n], d); });
      }
      unrolled<kKeys>([&](int n) ATTNKIT_INLINE_LAMBDA {
        const Vec<T> key = reader.template read<is_tail>(keys[n], d);
        unrolled<kRows>([&](int row) ATTNKIT_INLINE_LAMBDA {
          sums[n * kRows + row] += key * load(query + row * kTileSize);
        });
      });
    };
    const int length = cell.length;
    int d = 0;
    for (; d + kLanes<T> <= length; d += kLanes<T>) add_products(d, std::false_type{});
    if (d < length) add_products(d, std::true_type{});

    constexpr int kAtOnce = min_of(kKeys * kRows, kLanes<T>);
    T totals[kKeys * kRows];
    unrolled<kKeys * kRows / kAtOnce>([&](int group) ATTNKIT_INLINE_LAMBDA {
      const Vec<T> lanes = sum_lanes<T, kAtOnce>(sums + group * kAtOnce);
      unrolled<kAtOnce>([&](int at) ATTNKIT_INLINE_LAMBDA {
        totals[group * kAtOnce + at] = lanes[at * (kLanes<T> / kAtOnce)];
      });
    });
    unrolled<kKeys>([&](int n) ATTNKIT_INLINE_LAMBDA {
      __builtin_memcpy(&scores.at[cell.keys[key_at(n)]][patch.row], totals + n * kRows,
                       kRows * sizeof(T));
    });
  }
};

template <class T, class Reader>
struct SumInPlace {
  const CellInPlace& cell;
  const Tile<T>& weights;
  Tile<T>* out;
  Reader reader;

  template <int kRows>
  void run(Patch patch) const {
    constexpr int kVectors = min_of(kRegisters / 2 / kRows, 4), kWidth = kVectors * kLanes<T>;
    const int length = cell.length;
    int d = 0;
    for (; d + kWidth <= length; d += kWidth) block<kRows, kVectors, false>(patch, d);
    for (; d + kLanes<T> <= length; d += kLanes<T>) block<kRows, 1, false>(patch, d);
    if (d < length) block<kRows, 1, true>(patch, d);
  }

 private:
  template <int kRows, int kVectors, bool kIsTail>
  ATTNKIT_INLINE void block(const Patch& patch, unsigned first) const {
    Vec<T> sums[kRows][kVectors] = {};
    const bool prefetches = patch.prefetches && Reader::starts_line(first);
    for (int n = patch.keys.begin; n < patch.keys.end; ++n) {
      const std::byte* values = cell.starts[n] + patch.offset;
      const std::byte* ahead = cell.starts[n + kKeysAhead] + patch.offset;
      const T* weight = &weights.at[cell.keys[n]][patch.row];
      unrolled<kVectors>([&](int at) ATTNKIT_INLINE_LAMBDA {
        const std::size_t d = std::size_t{first} + at * kLanes<T>;
        if (prefetches && Reader::starts_line(at * kLanes<T>)) Reader::prefetch(ahead, d);
        const Vec<T> value = reader.template read<kIsTail>(values, d);
        unrolled<kRows>([&](int row)
                            ATTNKIT_INLINE_LAMBDA { sums[row][at] += weight[row] * value; });
      });
    }
    T* totals = &out[first / kTileSize].at[patch.row][first % kTileSize];
    unrolled<kRows * kVectors>([&](int n) ATTNKIT_INLINE_LAMBDA {
      T* total = totals + n / kVectors * kTileSize + n % kVectors * kLanes<T>;
      store(total, load(total) + sums[n / kVectors][n % kVectors]);
    });
  }
};

template <class T>
void dot_keys_in_place(const CellInPlace& keys, const Tile<T>* rows, Tile<T>& scores) {
  with_reader<T>(keys, [&](auto reader) {
    for_each_patch(keys, DotInPlace<T, decltype(reader)>{keys, rows, scores, reader});
  });
}

template <class T>
void sum_over_keys_in_place(const Tile<T>& weights, const CellInPlace& values, Tile<T>* rows) {
  with_reader<T>(values, [&](auto reader) {
    for_each_patch(values, SumInPlace<T, decltype(reader)>{values, weights, rows, reader});
  });
}

template <class T>
void scale_rows(Tile<T>* rows, int count, int dim, const PerRow<T>& factors) {
  for (int row = 0; row < count; ++row) {
    const T factor = factors.at[row];
    for (int d = 0; factor != 1 && d < dim; d += kLanes<T>) {
      T* at = &rows[d / kTileSize].at[row][d % kTileSize];
      store(at, factor == 0 ? Vec<T>{} : load(at) * factor);
    }
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
