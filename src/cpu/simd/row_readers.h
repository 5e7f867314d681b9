// Reads a key or value where it lies, a vector at a time. A row's tail is padded with zeros.
#pragma once

#include "cpu/simd/formats.h"

namespace attnkit::cpu::ATTNKIT_ISA {

/// For any format and strides.
template <class T>
struct GatheringReader {
  static constexpr bool kContiguous = false;

  const CellInPlace& cell;

  [[gnu::noinline]] Vec<T> read_part(const std::byte* row, int first) const {
    Vec<T> vector{};
    with_cache_format<T>(cell.dtype, [&](auto format) {
      vector = gather_vector<T, decltype(format)>(row, cell.step, first, cell.length);
    });
    return vector;
  }

  static ATTNKIT_INLINE void prefetch(const std::byte* /*row*/, std::int64_t /*first*/) {}
};

/// For elements that lie side by side.
template <class T, class Format>
struct ContiguousReader {
  using Element = typename Format::Element;
  static constexpr bool kContiguous = true;
  static constexpr int kVectorsPerLine = kLineBytes / sizeof(Vec<T, Element>);

  int length;

  /// The row must hold a whole vector from `first` on.
  static ATTNKIT_INLINE Vec<T> read(const std::byte* row, std::int64_t first) {
    return Format::widen(load_as<T, Element>(row + first * sizeof(Element)));
  }

  ATTNKIT_INLINE Vec<T> read_part(const std::byte* row, int first) const {
#ifdef __AVX512F__
    const int bytes = min_of(length - first, kLanes<T>) * static_cast<int>(sizeof(Element));
    const __m512i part =
        _mm512_maskz_loadu_epi8(~std::uint64_t{0} >> (64 - bytes), row + first * sizeof(Element));
    return Format::widen(load_as<T, Element>(&part));
#else
    if (first + kLanes<T> <= length) return read(row, first);
    return gather_vector<T, Format>(row, 1, first, length);
#endif
  }

  static ATTNKIT_INLINE void prefetch(const std::byte* row, std::int64_t first) {
    prefetch_line(row + first * sizeof(Element));
  }
};

/// Calls `use(reader)`. Every reader gives the same values, so strides never change a result.
template <class T, class Use>
ATTNKIT_INLINE void with_reader(const CellInPlace& cell, Use use) {
  with_cache_format<T>(cell.dtype, [&](auto format) {
    using Format = decltype(format);
    // Mixing fp64 with other types is too rare to repay its compile time.
    if constexpr ((sizeof(T) == 8) == (sizeof(typename Format::Element) == 8)) {
      if (cell.step == 1) return use(ContiguousReader<T, Format>{cell.length});
    }
    use(GatheringReader<T>{cell});
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
