// Packs rows of the caller's arrays, and tiles of weights, into the bf16 pairs that AMX multiplies.
#pragma once

#include <immintrin.h>

#include "cpu/simd/transfer.h"

namespace attnkit::cpu::amx {

/// A tile register holds 16 lines of 16 pairs. Both of a pair's elements go into the same sum.
inline constexpr int kLines = 16;
/// So one multiplication sums over this many elements. Operands are padded to it with zeros.
inline constexpr int kStep = 2 * kLines;

using Line = VectorOf<std::uint16_t, kStep>::Type;
using Square = Vec<float, std::uint32_t>[kLines];

/// 64 by 64 elements. The register for step s of the sum and results i to i + 15 starts at
/// `at[s][i]`. It has a line for each result in a left operand, and is transposed in a right one.
struct Operand {
  Line at[kTileSize / kStep][kTileSize];
};

/// Which of an array's axes a product sums over. A tile has room for an operand of each kind.
enum class Over : std::uint8_t { kDim, kRows };

ATTNKIT_INLINE Operand& operand_in(Tile<float>& tile, Over axis) {
  return reinterpret_cast<Operand*>(&tile)[static_cast<int>(axis)];
}
ATTNKIT_INLINE const Operand& operand_in(const Tile<float>& tile, Over axis) {
  return reinterpret_cast<const Operand*>(&tile)[static_cast<int>(axis)];
}

/// `low`, then `high`, rounded to nearest even.
ATTNKIT_INLINE Line narrow(Vec<float> low, Vec<float> high) {
  return bits_as<Line>(_mm512_cvtne2ps_pbh(high, low));
}

template <int kFirst>
ATTNKIT_INLINE Line pair_up(Line a, Line b) {
  return interleave<kFirst, kStep>(a, b, std::make_integer_sequence<int, kStep>{});
}

/// Reads bf16 or fp8 rows, either of which bf16 holds exactly.
class LineReader {
 public:
  explicit LineReader(const ArrayRows& rows)
      : rows_(rows), count_(rows.count), plain_(rows.dtype == DType::kBFloat16 && rows.step == 1) {}

  [[nodiscard]] ATTNKIT_INLINE Line read(int row, int first) const {
    if (row >= count_ || rows_.starts[row] == nullptr) return Line{};
    if (!plain_) return convert(row, first);
    const auto* start = reinterpret_cast<const std::uint16_t*>(rows_.starts[row]);
    return bits_as<Line>(_mm512_maskz_loadu_epi16(low_bits(rows_.length - first), start + first));
  }

 private:
  [[nodiscard, gnu::noinline]] Line convert(int row, int first) const {
    const auto read_as = [&](auto format) {
      const RowAccess<float, decltype(format)> access(rows_, format);
      return narrow(access.read(row, first), access.read(row, first + kLanes<float>));
    };
    return rows_.dtype == DType::kBFloat16 ? read_as(BFloat16Format<float>{})
                                           : read_as(Float8Format<float>{});
  }

  const ArrayRows& rows_;
  int count_;
  bool plain_;
};

template <bool kTransposed>
ATTNKIT_INLINE void store_square(Line* to, Square& square) {
  if constexpr (kTransposed) transpose(square);
  unrolled<kLines>([&](int line) { store(to + line, square[line]); });
}

enum class Side : std::uint8_t { kLeft, kRight };

/// Pairs each row's neighbouring elements.
template <Side kSide>
void pack_over_dim(const ArrayRows& from, Tile<float>* tiles) {
  const LineReader reader(from);
  for (int row = 0; row < round_up(from.count, kStep); row += kLines) {
    for (int d = 0; d < from.length; d += kStep) {
      Square square;
      unrolled<kLines>([&](int line) { store(&square[line], reader.read(row + line, d)); });
      Operand& operand = operand_in(tiles[d / kTileSize], Over::kDim);
      store_square<kSide == Side::kRight>(&operand.at[d % kTileSize / kStep][row], square);
    }
  }
}

/// Pairs the elements of neighbouring rows.
template <Side kSide>
void pack_over_rows(const ArrayRows& from, Tile<float>* tiles) {
  const LineReader reader(from);
  for (int row = 0; row < from.count; row += kStep) {
    for (int d = 0; d < from.length; d += kStep) {
      Square low, high;
      unrolled<kLines>([&](int line) {
        const Line even = reader.read(row + 2 * line, d), odd = reader.read(row + 2 * line + 1, d);
        store(&low[line], pair_up<0>(even, odd));
        store(&high[line], pair_up<kLines>(even, odd));
      });
      Line* to = &operand_in(tiles[d / kTileSize], Over::kRows).at[row / kStep][d % kTileSize];
      store_square<kSide == Side::kLeft>(to, low);
      store_square<kSide == Side::kLeft>(to + kLines, high);
    }
  }
}

/// The smallest run of whole steps that holds `range`.
ATTNKIT_INLINE Range whole_steps(Range range) {
  return {range.begin / kStep * kStep, round_up(range.end, kStep)};
}

/// A right operand that sums over keys. Those outside `extent` get weights of zero.
ATTNKIT_INLINE void pack_weights_over_keys(const Tile<float>& weights, Extent extent, Operand& to) {
  constexpr Line kAlternating = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  const Range keys = whole_steps(extent.keys);
  for (int key = keys.begin; key < keys.end; key += 2) {
    const __mmask32 kept = (extent.keys.contains(key) ? 0x55555555U : 0) |
                           (extent.keys.contains(key + 1) ? 0xAAAAAAAAU : 0);
    Line* lines = &to.at[key / kStep][key % kStep / 2];
    unrolled<kTileSize / kLines>([&](int vector) {
      const int row = vector * kLines;
      const Line both = narrow(load(&weights.at[key][row]), load(&weights.at[key + 1][row]));
      store(lines + row, _mm512_maskz_permutexvar_epi16(kept, bits_as<__m512i>(kAlternating),
                                                        bits_as<__m512i>(both)));
    });
  }
}

/// A left operand that sums over rows. All outside `extent` is zero.
ATTNKIT_INLINE void pack_weights_over_rows(const Tile<float>& weights, Extent extent, Operand& to) {
  const Range keys = whole_steps(extent.keys);
  for (int row = 0; row < extent.rows; row += kStep) {
    const __mmask32 rows = low_bits(extent.rows - row);
    for (int key = keys.begin; key < keys.end; ++key) {
      const float* from = &weights.at[key][row];
      store(&to.at[row / kStep][key],
            _mm512_maskz_cvtne2ps_pbh(extent.keys.contains(key) ? rows : 0,
                                      load(from + kLanes<float>), load(from)));
    }
  }
}

}  // namespace attnkit::cpu::amx
