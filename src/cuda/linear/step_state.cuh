// A block's columns of one head's state in its registers, and their way from and to the pool.
#pragma once

#include "cuda/linear/step_tokens.cuh"

namespace attnkit::gpu::linear {

/// A thread has squares of 4 x 4 elements, which are four vectors whichever axis is contiguous.
inline constexpr int kSide = 4;

enum class Vectors : std::uint8_t { kOfRows, kOfColumns, kNone };

/// [slots, heads, dim, v_dim]
struct Pool {
  void* data;
  std::int64_t stride, head_stride, row_stride, column_stride;
  int dim, v_dim;
  Vectors vectors;

  static Pool of(const TensorView& states) {
    const auto& strides = states.strides;
    const auto runs_along = [&](int axis) {
      for (int other = 0; other < 4; ++other) {
        if (other != axis && states.shape[other] > 1 && strides[other] % kSide != 0) return false;
      }
      return strides[axis] == 1 && states.shape[axis] % kSide == 0 &&
             reinterpret_cast<std::uintptr_t>(states.data) % (kSide * size_of(states.dtype)) == 0;
    };
    const Vectors vectors = runs_along(3)   ? Vectors::kOfRows
                            : runs_along(2) ? Vectors::kOfColumns
                                            : Vectors::kNone;
    return {states.data,
            strides[0],
            strides[1],
            strides[2],
            strides[3],
            static_cast<int>(states.shape[2]),
            static_cast<int>(states.shape[3]),
            vectors};
  }
};

template <class Stored, int kRows, Vectors kVectors>
class StepState {
 public:
  /// So many threads share the rows of a column.
  static constexpr int kParts = kRows <= 128 ? 8 : 16;
  static constexpr int kSquaresPerRow = kStepColumns / kSide, kThreads = kParts * kSquaresPerRow;

  ATTNKIT_DEVICE StepState(const Pool& pool, const StepPlace& place) : pool_(pool), place_(place) {}

  /// Neighbouring lanes go along the contiguous axis.
  ATTNKIT_DEVICE static int part() {
    const unsigned thread = unhoisted_thread();
    return static_cast<int>(kDown ? thread % kParts : thread / kSquaresPerRow);
  }
  ATTNKIT_DEVICE static int own_column() {
    const unsigned thread = unhoisted_thread();
    return kSide * static_cast<int>(kDown ? thread / kParts : thread % kSquaresPerRow);
  }

  /// Calls `visit(value, row, j)` for the elements in column `own_column() + j`.
  template <class Visit>
  ATTNKIT_DEVICE void for_each(Visit visit) {
    const int first_row = part() * kSide;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int j = 0; j < kSide; ++j) visit(values_[i][j], first_row + below(i), j);
    }
  }

  /// Only `unpack` waits for it.
  ATTNKIT_DEVICE void fetch(std::int64_t slot, bool exists) {
    for_each_vector(slot, exists, [&](int i, const Stored* start, int columns) {
      if constexpr (kVectors == Vectors::kNone) {
#pragma unroll
        for (int at = 0; at < kSide; ++at) {
          if (at < columns) fetched_[i].of[at] = start[at * pool_.column_stride];
        }
      } else {
        fetched_[i] = __ldca(reinterpret_cast<const Words*>(start));
      }
    });
  }

  ATTNKIT_DEVICE void unpack() {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      Packed packed = fetched_[i];
      // The compiler would split 16-bit numbers where they are loaded, and wait for them there.
      if constexpr (std::is_same_v<Packed, uint2>) packed = {opaque(packed.x), opaque(packed.y)};
      const auto vector = bits_as<Vector>(packed);
#pragma unroll
      for (int at = 0; at < kSide; ++at) element(i, at) = static_cast<float>(vector.of[at]);
    }
  }

  ATTNKIT_DEVICE void save(std::int64_t slot) {
    Vector vectors[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int at = 0; at < kSide; ++at) vectors[i].of[at] = static_cast<Stored>(element(i, at));
    }
    for_each_vector(slot, true, [&](int i, Stored* start, int columns) {
      if constexpr (kVectors == Vectors::kNone) {
#pragma unroll
        for (int at = 0; at < kSide; ++at) {
          if (at < columns) start[at * pool_.column_stride] = vectors[i].of[at];
        }
      } else {
        __stwb(reinterpret_cast<Words*>(start), bits_as<Words>(vectors[i]));
      }
    });
  }

 private:
  static constexpr int kOwnRows = kRows / kParts;
  static constexpr bool kDown = kVectors == Vectors::kOfColumns;

  struct alignas(kSide * sizeof(Stored)) Vector {
    Stored of[kSide];
  };
  using Words = std::conditional_t<sizeof(Vector) == sizeof(uint4), uint4, uint2>;
  using Packed = std::conditional_t<kVectors == Vectors::kNone, Vector, Words>;

  /// How far a thread's `i`th row is below its first.
  ATTNKIT_DEVICE static int below(int i) { return i / kSide * (kParts * kSide) + i % kSide; }

  /// Of the thread's `i`th vector.
  ATTNKIT_DEVICE float& element(int i, int at) {
    return kDown ? values_[i - i % kSide + at][i % kSide] : values_[i][at];
  }

  /// Calls `visit(i, start, columns)` for the vectors that the state has, with how many columns it
  /// has from the thread's first.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_vector(std::int64_t slot, bool exists, Visit visit) const {
    const int first_row = part() * kSide, first = place_.first_column + own_column();
    const int columns = pool_.v_dim - first,
              rows = columns > 0 && exists ? pool_.dim - first_row : 0;
    const std::int64_t across = kDown ? pool_.column_stride : pool_.row_stride;
    const std::int64_t to_next_square = below(kSide) * (kDown ? 1 : across) - (kSide - 1) * across;
    Stored* start = static_cast<Stored*>(pool_.data) + times(place_.head, pool_.head_stride) +
                    times(first_row, pool_.row_stride) + times(first, pool_.column_stride) +
                    slot * pool_.stride;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int line = i % kSide;
      const bool is_inside = kDown ? below(i - line) < rows && line < columns : below(i) < rows;
      if (is_inside) visit(i, start, columns);
      start = opaque(start + (line + 1 < kSide ? across : to_next_square));
    }
  }

  const Pool& pool_;
  StepPlace place_;
  Packed fetched_[kOwnRows] = {};
  float values_[kOwnRows][kSide];
};

}  // namespace attnkit::gpu::linear
