// A scan's tiles in shared memory, with a row for each token. Warps read and write their blocks
// either way round. Tiles of floats take arrays of any dtype and strides.
#pragma once

#include "cuda/portable/linear/block.cuh"
#include "cuda/portable/linear/kernels.h"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu::portable {

/// Calls `use` with an address as a pointer to elements of its dtype.
template <class Use>
ATTNKIT_DEVICE void with_dtype(DType dtype, const char* address, Use use) {
  void* elements = const_cast<char*>(address);
  if (dtype == DType::kFloat32) return use(static_cast<float*>(elements));
  if (dtype == DType::kFloat16) return use(static_cast<__half*>(elements));
  use(static_cast<__nv_bfloat16*>(elements));
}

/// One head of an array, for some tokens of a sequence and from some column on. It lives in shared
/// memory, which spares both registers and arithmetic.
struct alignas(16) TokenRows {
  char* origin;
  std::int64_t row_bytes;
  Range tokens;
  int columns;
  DType dtype;
  bool has_whole_runs;
  std::int64_t column_stride;

  ATTNKIT_DEVICE static TokenRows of(const TokenArray& array, const Sequence& sequence,
                                     Range tokens, int head, int first_column = 0) {
    return {const_cast<char*>(array.address(sequence, 0, head, first_column)),
            array.rows.row_stride * array.size,
            tokens,
            array.rows.columns - first_column,
            array.dtype,
            array.has_whole_runs,
            array.column_stride};
  }

  /// For whole runs.
  ATTNKIT_DEVICE TokenRows from_column(int column) const {
    TokenRows rows = *this;
    rows.origin += column * size(), rows.columns -= column;
    return rows;
  }

  ATTNKIT_DEVICE int size() const { return dtype == DType::kFloat32 ? 4 : 2; }
  ATTNKIT_DEVICE char* row(int token) const {
    return origin + static_cast<unsigned>(token) * static_cast<std::uint64_t>(row_bytes);
  }
  ATTNKIT_DEVICE bool has(int token, int column) const {
    return (token < tokens.end) & (column < columns);
  }

  /// With `kBFloat16`, the array is known to have whole runs of those.
  template <bool kBFloat16>
  ATTNKIT_DEVICE void write(const Run& run, int token, int column) const {
    if (!has(token, column)) return;
    if (kBFloat16) return run.store(reinterpret_cast<__nv_bfloat16*>(row(token)) + column);
    if (!has_whole_runs) return write_by_element(run, token, column);
    with_dtype(dtype, row(token), [&](auto* to) { run.store(to + column); });
  }

  /// Unrolled, these two loops would double the time that the kernels take to compile.
  ATTNKIT_DEVICE void read_by_element(float* run, int token, int column) const {
#pragma unroll 1
    for (int i = 0; i < Run::kLength; ++i, ++column) {
      run[i] = 0.0F;
      if (!has(token, column)) continue;
      with_dtype(dtype, row(token), [&](auto* from) { run[i] = from[column * column_stride]; });
    }
  }

  ATTNKIT_DEVICE void write_by_element(Run rest, int token, int column) const {
#pragma unroll 1
    for (const int end = min_of(column + Run::kLength, columns); column < end; ++column) {
      with_dtype(dtype, row(token), [&](auto* to) { to[column * column_stride] = rest.values[0]; });
#pragma unroll
      for (int i = 1; i < Run::kLength; ++i) rest.values[i - 1] = rest.values[i];
    }
  }
};

template <Precision kPrecision, int kRows, int kColumns>
class alignas(16) TokenTile {
 public:
  using Stored = StoredAs<kPrecision>;
  using Operand = Block<kPrecision>;

  /// The block from `row` and `column` on, or its transpose, in the registers that either side of
  /// a product wants it in.
  template <bool kTransposed = false>
  ATTNKIT_DEVICE Operand left(int row, int column) const {
    return get<kTransposed, false>(row, column);
  }

  template <bool kTransposed = false>
  ATTNKIT_DEVICE Operand right(int row, int column) const {
    return get<kTransposed, true>(row, column);
  }

  template <bool kTransposed = false>
  ATTNKIT_DEVICE Square values(int row, int column) const {
    if constexpr (kIsFloat<Stored>) {
      return square_of([&](int half, int right) {
        return kTransposed ? *own<true>(row, column, half, right)
                           : value_of_pair(own<false>(row, column, half, right / 8 * 8), right % 2);
      });
    } else {
      return left<kTransposed>(row, column).values();
    }
  }

  template <bool kTransposed = false>
  ATTNKIT_DEVICE void put(const Operand& block, int row, int column) {
    if constexpr (kIsFloat<Stored>) {
      block.values().for_each([&](float value, int half, int right) {
        *own<kTransposed>(row, column, half, right) = value;
      });
    } else {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int half = kTransposed ? word / 2 : word % 2, far = kTransposed ? word % 2 : word / 2;
        *reinterpret_cast<std::uint32_t*>(own<false>(row, column, half, 8 * far)) =
            kTransposed ? transpose_pairs(block.words[word]) : block.words[word];
      }
    }
  }

  /// Calls `visit(row, column)` for each run of 8 elements that is this thread's. A row's runs
  /// belong to neighbouring lanes.
  template <int kThreads, class Visit>
  ATTNKIT_DEVICE static void for_each_run(Visit visit) {
    constexpr int kLanes = kColumns / Run::kLength, kRound = kThreads / kLanes;
    const unsigned thread = unhoisted_thread();
    if (kRound > kRows && thread >= kRows * kLanes) return;
#pragma unroll(kIsFloat <Stored> ? 1 : kRows)
    for (int down = 0; down < kRows; down += kRound) {
      visit(down + thread / kLanes, thread % kLanes * Run::kLength);
    }
  }

  /// Starts to load the tokens from `first` on. A thread calls `settle` once its copies are done.
  template <int kThreads>
  ATTNKIT_DEVICE void load(const TokenRows from, int first) {
    const int size = kIsFloat<Stored> ? from.size() : 2;
    for_each_run<kThreads>(from, first, size,
                           [&](int row, int column, const char* source, bool exists) {
                             if constexpr (kIsFloat<Stored>) {
                               if (!from.has_whole_runs)
                                 return from.read_by_element(at(row, column), first + row, column);
                             }
                             auto* target = reinterpret_cast<uint4*>(at(row, column));
                             if (size == 2) return cp_async_or_zfill(target, source, exists);
                             cp_async<16, /*kThroughL1=*/true>(target, source, exists ? 16 : 0);
                             cp_async<16, true>(target + 1, source + 16, exists ? 16 : 0);
                           });
  }

  /// Widens 16-bit runs where they landed.
  template <int kThreads>
  ATTNKIT_DEVICE void settle(const TokenRows& from) {
    if constexpr (kPrecision == Precision::kTf32) {
      if (!from.has_whole_runs || from.size() == 4) return;
      const auto widen = [&]<class Element>(Element) {
        for_each_run<kThreads>([&](int row, int column) {
          Run::load(reinterpret_cast<const Element*>(at(row, column))).store(at(row, column));
        });
      };
      from.dtype == DType::kFloat16 ? widen(__half{}) : widen(__nv_bfloat16{});
    }
  }

  /// A thread stores the runs that it loads, so the next load need not wait for others.
  template <int kThreads>
  ATTNKIT_DEVICE void store(const TokenRows to, int first) const {
    for_each_run<kThreads>(to, first, 2, [&](int row, int column, char* target, bool exists) {
      if constexpr (kIsFloat<Stored>) {
        to.write<false>(run(row, column), first + row, column);
      } else {
        const uint4 words = *reinterpret_cast<const uint4*>(at(row, column));
        if (exists) __stwb(reinterpret_cast<uint4*>(target), words);
      }
    });
  }

  ATTNKIT_DEVICE Run run(int row, int column) const { return Run::load(at(row, column)); }

 private:
  /// Calls `visit(row, column, address, exists)`, for whole runs of elements of this `size`.
  template <int kThreads, class Visit>
  ATTNKIT_DEVICE static void for_each_run(const TokenRows& rows, int first, int size, Visit visit) {
    constexpr int kLanes = kColumns / Run::kLength;
    const unsigned thread = unhoisted_thread();
    char* address = rows.row(first + thread / kLanes) + thread % kLanes * Run::kLength * size;
    for_each_run<kThreads>([&](int row, int column) {
      visit(row, column, address, rows.has(first + row, column));
      address += kThreads / kLanes * rows.row_bytes;
    });
  }

  template <bool kTransposed, bool kRight>
  ATTNKIT_DEVICE Operand get(int row, int column) const {
    if constexpr (kIsFloat<Stored>) {
      return Operand::unrounded(values<kTransposed>(row, column));
    } else {
      const int lane = lane_index();
      const Stored* lanes = kTransposed != kRight ? at(lane % 8 + lane / 16 * 8, lane & 8)
                                                  : at(lane % 16, lane / 16 * 8);
      std::uint32_t words[4];
      ldmatrix<kTransposed>(words, *reinterpret_cast<const uint4*>(lanes + offset_of(row, column)));
      return {{{words[0], words[kRight ? 2 : 1], words[kRight ? 1 : 2], words[3]}}};
    }
  }

  /// The padding keeps both ways of reading a block free of bank conflicts.
  ATTNKIT_DEVICE static constexpr int offset_of(unsigned row, unsigned column) {
    return row * (kColumns + 8) + (kIsFloat<Stored> ? row / 4 * 8 : 0) + column;
  }

  ATTNKIT_DEVICE Stored* at(int row, int column) const {
    return const_cast<Stored*>(elements_) + offset_of(row, column);
  }

  /// Where the thread's element of a block lies.
  template <bool kTransposed>
  ATTNKIT_DEVICE Stored* own(int row, int column, int half, int right) const {
    return kTransposed
               ? at(thread_column(), thread_row()) + offset_of(row + right, column + 8 * half)
               : at(thread_row(), thread_column()) + offset_of(row + 8 * half, column + right);
  }

  ATTNKIT_DEVICE static float value_of_pair(const float* pair, int which) {
    const float2 both = *reinterpret_cast<const float2*>(pair);
    return which == 0 ? both.x : both.y;
  }

  Stored elements_[kRows * (kColumns + 8) + (kIsFloat<Stored> ? 2 * kRows : 0)];
};

}  // namespace attnkit::gpu::portable
