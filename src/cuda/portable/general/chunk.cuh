// A chunk is 128 bytes of each row of a tile, in shared memory. Arrays of any width go through it.
#pragma once

#include "core/elements.h"
#include "cuda/portable/general/matrix.h"
#include "cuda/portable/general/tuning.h"
#include "cuda/ptx/instructions.cuh"

namespace attnkit::gpu::general {

template <class Element>
inline constexpr DType kDTypeOf = std::is_same_v<Element, float>    ? DType::kFloat32
                                  : std::is_same_v<Element, __half> ? DType::kFloat16
                                                                    : DType::kBFloat16;

/// The first of the warp's 16 rows in a tile.
ATTNKIT_DEVICE int warp_row(unsigned thread = threadIdx.x) {
  return thread / kWarpSize * kRowsPerWarp;
}

/// The row of a tile whose address this lane works out for its warp.
ATTNKIT_DEVICE int lane_row() { return warp_row() + lane_index() % kRowsPerWarp; }

/// The address of the warp's row number `row`, given each lane's `own`.
ATTNKIT_DEVICE char* address_of(int row, const char* own) {
  return reinterpret_cast<char*>(
      __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(own), row));
}

template <class Element>
class Chunk {
 public:
  static constexpr int kColumns = kChunkRowBytes / sizeof(Element);
  static constexpr int kPieces = kChunkRowBytes / sizeof(uint4);

  /// The swizzle spreads the same piece of eight rows over all the banks.
  ATTNKIT_DEVICE uint4& piece(int row, int index) { return pieces_[row][index ^ row % kPieces]; }

  ATTNKIT_DEVICE std::uint32_t& word(int row, int index) {
    return reinterpret_cast<std::uint32_t*>(&piece(row, index / 4))[index % 4];
  }

  /// Each warp starts to fill its rows from column `first` on; `own` is the address of
  /// `lane_row()`. Null rows and columns past the last become zeros. With `kConverts`, a chunk of
  /// floats also takes 16-bit arrays, and a 16-bit chunk takes fp8.
  template <bool kConverts>
  ATTNKIT_DEVICE void load(const Matrix& matrix, const char* own, int first) {
    if (kConverts && matrix.dtype != kDTypeOf<Element>) {
      if constexpr (kFloats) {
        const bool is_half = matrix.dtype == DType::kFloat16;
        gather<std::uint16_t>(matrix, own, first, [&](const std::uint16_t* bits) {
          return __float_as_uint(is_half ? from_float16(*bits) : from_bfloat16(*bits));
        });
      } else if (matrix.aligned && matrix.columns % kPerPiece == 0) {
        widen_pieces(matrix, own, first);
      } else {
        gather<std::uint8_t>(matrix, own, first,
                             [](const std::uint8_t* bits) { return widen(bits[0], bits[1]); });
      }
    } else if (matrix.aligned) {
      copy_pieces(matrix, own, first);
    } else if constexpr (kFloats) {
      copy_words(matrix, own, first);
    } else {
      gather<std::uint16_t>(matrix, own, first, [](const std::uint16_t* bits) {
        return bits[0] | std::uint32_t{bits[1]} << 16;
      });
    }
  }

 private:
  static constexpr bool kFloats = std::is_same_v<Element, float>;
  static constexpr int kBytes = sizeof(Element), kPerWord = 4 / kBytes, kPerPiece = 16 / kBytes;
  /// A warp covers its rows in this many rounds of one piece a lane.
  static constexpr int kRowsPerRound = kWarpSize / kPieces, kRounds = kRowsPerWarp / kRowsPerRound;

  ATTNKIT_DEVICE static int row_in(int round, unsigned thread = threadIdx.x) {
    return round * kRowsPerRound + thread % kWarpSize / kPieces;
  }

  ATTNKIT_DEVICE static std::uint32_t widen(std::uint8_t first, std::uint8_t second) {
    return pack<Element>(from_float8(first), from_float8(second));
  }

  ATTNKIT_DEVICE void copy_pieces(const Matrix& matrix, const char* own, int first) {
    // The products of floats take long enough to hide the arithmetic, and need the registers.
    const unsigned thread = kFloats ? unhoisted_thread() : threadIdx.x;
    const int index = thread % kPieces, column = first + index * kPerPiece;
    const int bytes = clamp_to(matrix.columns - column, 0, int{kPerPiece}) * kBytes;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const char* row = address_of(row_in(round, thread), own);
      cp_async<16>(&piece(warp_row(thread) + row_in(round, thread), index), row + column * kBytes,
                   row != nullptr ? bytes : 0);
    }
  }

  ATTNKIT_DEVICE void copy_words(const Matrix& matrix, const char* own, int first) {
    const unsigned thread = unhoisted_thread();
    const int lane = thread % kWarpSize, column = first + lane;
#pragma unroll 1
    for (int at = 0; at < kRowsPerWarp; ++at) {
      const char* row = address_of(at, own);
      cp_async<4>(&word(warp_row(thread) + at, lane), row + column * matrix.column_bytes,
                  row != nullptr && column < matrix.columns ? kBytes : 0);
    }
  }

  ATTNKIT_DEVICE void widen_pieces(const Matrix& matrix, const char* own, int first) {
    const int index = lane_index() % kPieces, column = first + index * kPerPiece;
    uint2 stored[kRounds] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const char* row = address_of(row_in(round), own);
      if (row != nullptr && column < matrix.columns) {
        stored[round] = *reinterpret_cast<const uint2*>(row + column);
      }
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto [low, high] = stored[round];
      piece(warp_row() + row_in(round), index) = {widen(low, low >> 8), widen(low >> 16, low >> 24),
                                                  widen(high, high >> 8),
                                                  widen(high >> 16, high >> 24)};
    }
  }

  /// Through registers, a word a lane. Several rows are read before any is used, so that their
  /// waits overlap.
  template <class Stored, class ToWord>
  ATTNKIT_DEVICE void gather(const Matrix& matrix, const char* own, int first, ToWord to_word) {
    constexpr int kRows = kFloats ? 8 : 2;
    const unsigned thread = unhoisted_thread();
    const int lane = thread % kWarpSize;
#pragma unroll 1
    for (int base = 0; base < kRowsPerWarp; base += kRows) {
      Stored stored[kRows][kPerWord] = {};
#pragma unroll
      for (int at = 0; at < kRows; ++at) {
        const char* row = address_of(base + at, own);
#pragma unroll
        for (int i = 0; i < kPerWord; ++i) {
          const int column = first + lane * kPerWord + i;
          if (row != nullptr && column < matrix.columns) {
            stored[at][i] = *reinterpret_cast<const Stored*>(row + column * matrix.column_bytes);
          }
        }
      }
#pragma unroll
      for (int at = 0; at < kRows; ++at) {
        word(warp_row(thread) + base + at, lane) = to_word(stored[at]);
      }
    }
  }

  uint4 pieces_[kTileRows][kPieces];
};

}  // namespace attnkit::gpu::general
