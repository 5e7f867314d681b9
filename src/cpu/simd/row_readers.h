// Reads a key or value where it lies, a vector at a time. A row's tail is padded with zeros.
#pragma once

#include "cpu/simd/formats.h"

namespace attnkit::cpu::ATTNKIT_ISA {

/// For any format and strides.
template <class T>
struct GatheringReader {
  const CellInPlace& cell;

  template <bool kIsTail>
  ATTNKIT_INLINE Vec<T> read(const std::byte* row, std::size_t first) const {
    return gather(cell, row, static_cast<int>(first));
  }

  static ATTNKIT_INLINE bool starts_line(std::size_t /*element*/) { return false; }
  static ATTNKIT_INLINE void prefetch(const std::byte* /*row*/, std::size_t /*element*/) {}

  [[gnu::noinline]] static Vec<T> gather(const CellInPlace& cell, const std::byte* row, int first) {
    Vec<T> vector{};
    with_format<T>(cell.dtype, [&](auto format) {
      vector = gather_vector<T, decltype(format)>(row, cell.step, first, cell.length);
    });
    return vector;
  }
};

/// For elements that lie side by side.
template <class T, class Format>
struct ContiguousReader {
  using Element = typename Format::Element;

  int length;

  template <bool kIsTail>
  ATTNKIT_INLINE Vec<T> read(const std::byte* row, std::size_t first) const {
    const std::byte* start = row + first * sizeof(Element);
    if constexpr (!kIsTail) return Format::widen(load_as<T, Element>(start));
#ifdef __AVX512F__
    const __mmask64 bytes = (std::uint64_t{1} << (length - first) * sizeof(Element)) - 1;
    const __m512i tail = _mm512_maskz_loadu_epi8(bytes, start);
    return Format::widen(load_as<T, Element>(&tail));
#else
    return gather_vector<T, Format>(row, 1, static_cast<int>(first), length);
#endif
  }

  static ATTNKIT_INLINE bool starts_line(std::size_t element) {
    return element * sizeof(Element) % kLineBytes == 0;
  }
  static ATTNKIT_INLINE void prefetch(const std::byte* row, std::size_t element) {
    prefetch_line(row + element * sizeof(Element));
  }
};

/// Calls `use(reader)`. Every reader gives the same values, so strides never change a result.
template <class T, class Use>
ATTNKIT_INLINE void with_reader(const CellInPlace& cell, Use use) {
  with_format<T>(cell.dtype, [&](auto format) {
    using Format = decltype(format);
    // Mixing fp64 with other types is too rare to repay its compile time.
    if constexpr ((sizeof(T) == 8) == (sizeof(typename Format::Element) == 8)) {
      if (cell.step == 1) return use(ContiguousReader<T, Format>{cell.length});
    }
    use(GatheringReader<T>{cell});
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
