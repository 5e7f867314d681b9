// Moves rows between the caller's arrays, of any format and strides, and tiles.
#pragma once

#include "cpu/simd/formats.h"

namespace attnkit::cpu::ATTNKIT_ISA {

/// A head's rows often lie a page apart, where the hardware's prefetchers do not follow them.
inline constexpr int kRowsAhead = 8;

/// Reads and writes a vector's worth of one row, from element `first` on.
template <class T, class Format>
class RowAccess {
  using Element = typename Format::Element;

 public:
  RowAccess(const ArrayRows& rows, Format /*format*/)
      : rows_(rows), count_(rows.count), contiguous_(rows.step == 1 ? rows.length : 0) {}

  [[nodiscard]] ATTNKIT_INLINE Vec<T> read(int row, int first) const {
    const Element* start = start_of(row);
    if (start == nullptr) return Vec<T>{};
    if (contiguous_ < first + kLanes<T>) {
      return gather_vector<T, Format>(start, rows_.step, first, rows_.length);
    }
    return Format::widen(load_as<T, Element>(start + first));
  }

  ATTNKIT_INLINE void write(int row, int first, Vec<T> value) const {
    Element* start = start_of(row);
    if (start == nullptr) return;
    if (contiguous_ < first + kLanes<T>) return scatter(rows_, start, first, value);
    store(start + first, Format::narrow(value));
  }

  ATTNKIT_INLINE void prefetch(int row) const {
    constexpr int kElementsPerLine = kLineBytes / sizeof(Element);
    const Element* start = start_of(row);
    if (start == nullptr) return;
    for (int at = 0; at < contiguous_; at += kElementsPerLine) prefetch_line(start + at);
  }

 private:
  [[nodiscard]] ATTNKIT_INLINE Element* start_of(int row) const {
    return row < count_ ? reinterpret_cast<Element*>(rows_.starts[row]) : nullptr;
  }

  [[gnu::noinline]] static void scatter(const ArrayRows& rows, Element* start, int first,
                                        Vec<T> value) {
    const Vec<T, Element> elements = Format::narrow(value);
    for (int lane = 0; lane < min_of(kLanes<T>, rows.length - first); ++lane) {
      start[(first + lane) * rows.step] = elements[lane];
    }
  }

  const ArrayRows& rows_;
  int count_;
  int contiguous_;  ///< how many elements of a row lie side by side
};

/// Calls `visit(access, row, d)` for every `row_step`th row and each vector along it.
template <class T, bool kMayBeFloat8 = false, class Visit>
ATTNKIT_INLINE void for_each_piece(const ArrayRows& rows, int row_step, Visit visit) {
  const auto in_format = [&rows, row_step, visit](auto format) {
    const RowAccess<T, decltype(format)> access(rows, format);
    const int count = rows.count, length = rows.length;
    int fetched = 0;
    for (int row = 0; row < count; row += row_step) {
      while (fetched < row + row_step + kRowsAhead) access.prefetch(fetched++);
      for (int d = 0; d < length; d += kLanes<T>) visit(access, row, static_cast<unsigned>(d));
    }
  };
  if constexpr (kMayBeFloat8) {
    with_cache_format<T>(rows.dtype, in_format);
  } else {
    with_format<T>(rows.dtype, in_format);
  }
}

template <class T>
void load_rows(const ArrayRows& from, T factor, Tile<T>* rows) {
  for_each_piece<T, /*kMayBeFloat8=*/true>(from, 1, [=](const auto& access, int row, unsigned d) {
    store(&rows[d / kTileSize].at[row][d % kTileSize], access.read(row, d) * factor);
  });
}

template <class T>
void store_rows(const Tile<T>* rows, const ArrayRows& to) {
  for_each_piece<T>(to, 1, [=](const auto& access, int row, unsigned d) {
    access.write(row, d, load(&rows[d / kTileSize].at[row][d % kTileSize]));
  });
}

template <class T>
void load_columns(const ArrayRows& from, T factor, Tile<T>* columns) {
  for_each_piece<T>(from, kLanes<T>, [=](const auto& access, int row, unsigned d) {
    Vec<T> square[kLanes<T>];
    for (int at = 0; at < kLanes<T>; ++at) square[at] = access.read(row + at, d) * factor;
    transpose(square);
    for (int at = 0; at < kLanes<T>; ++at) {
      store(&columns[d / kTileSize].at[d % kTileSize + at][row], square[at]);
    }
  });
}

template <class T>
void store_columns(const Tile<T>* columns, const PerRow<T>& factors, const ArrayRows& to) {
  for_each_piece<T>(to, kLanes<T>, [columns, &factors](const auto& access, int row, unsigned d) {
    const Vec<T> factor = load(&factors.at[row]);
    Vec<T> square[kLanes<T>];
    for (int at = 0; at < kLanes<T>; ++at) {
      const Vec<T> column = load(&columns[d / kTileSize].at[d % kTileSize + at][row]);
      square[at] = factor == 0 ? Vec<T>{} : column * factor;
    }
    transpose(square);
    for (int at = 0; at < kLanes<T>; ++at) access.write(row + at, d, square[at]);
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
