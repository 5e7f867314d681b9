// The decays within a chunk, as products of its tokens' own. No quotient or difference of sums is
// taken, so nothing overflows and a gentle gate keeps its digits behind a steep one.
//
// Blocks of 1, 2, 4 and 8 tokens are joined in turn. From a token of an early block to one of its
// late neighbour, the decay is that until the early block's end times that since the late one's
// start. So each joint is one pass of the tensor cores, and each pair of tokens is in one pass.
#pragma once

#include "cuda/linear/retention.cuh"
#include "cuda/portable/linear/block.cuh"

namespace attnkit::gpu::portable {

/// Whether the pass for blocks of `size` has the pair of a `reader` and an earlier `writer`.
ATTNKIT_DEVICE bool is_in_pass(int reader, int writer, int size) {
  return reader > writer && (reader ^ writer) / size == 1;
}

/// `kDown` says that tokens are the rows of a square; or else they are its columns.
template <bool kDown>
struct Decays {
  Square from_start;  ///< with the token's own
  Square to_end = square_of([](int, int) { return 1.0F; });

  /// Calls `pass(size, factors)`, whose factors are to the joint for early tokens and from it for
  /// late ones.
  template <class Pass>
  ATTNKIT_DEVICE Decays(const Square& own, Pass pass) : from_start(own) {
    Square whole = own;
#pragma unroll
    for (int size = 1; size < kChunk; size *= 2) {
      const auto is_late = [&](int half, int column) {
        return ((kDown ? row_in_square(half) : column_in_square(column)) & size) != 0;
      };
      pass(size, square_of([&](int half, int column) {
             return is_late(half, column) ? from_start.at(half, column) : to_end.at(half, column);
           }));
      Square other = neighbours(whole, size);
      other.for_each([&](float factor, int half, int column) {
        if (is_late(half, column)) {
          from_start.at(half, column) *= factor;
        } else {
          to_end.at(half, column) *= factor;
        }
      });
      whole = whole * other;
    }
  }

  ATTNKIT_DEVICE explicit Decays(const Square& own) : Decays(own, [](int, const Square&) {}) {}

  /// The sum over all tokens, in each one's place.
  ATTNKIT_DEVICE static Square total(Square terms) {
#pragma unroll
    for (int size : {8, 1, 2, 4}) terms = terms + neighbours(terms, size);
    return terms;
  }

 private:
  /// The values of the tokens that are `size` away within the joined block.
  ATTNKIT_DEVICE static Square neighbours(Square of, int size) {
    return square_of([&](int half, int column) {
      if (kDown && size == 8) return of.at(1 - half, column);
      if (!kDown && (size == 1 || size == 8)) return of.at(half, column ^ size);
      return of_lane(of.at(half, column), kDown ? size * kLanesPerRow : size / 2);
    });
  }

  /// Unlike `__shfl_xor_sync`, this lets the compiler merge equal ones and drop unused ones.
  ATTNKIT_DEVICE static float of_lane(float value, int flipped) {
    asm("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(value) : "r"(flipped));
    return value;
  }
};

template <Precision kPrecision>
ATTNKIT_DEVICE Square exp_of(Square logs) {
  return square_of([&](int half, int column) {
    const float log = logs.at(half, column);
    return kPrecision == Precision::kFloat32 ? expf(log) : fast_exp2(log * kLog2E);
  });
}

/// What a state keeps of itself over a chunk. It comes from the sum of the gates, as the rounding
/// errors of a product would add up over a long memory.
template <Precision kPrecision>
struct Kept : linear::Retention {
  ATTNKIT_DEVICE static Kept of(float log_decay) {
    if constexpr (kPrecision == Precision::kFloat32) return {Retention::of(log_decay)};
    return {{fast_exp2(log_decay * kLog2E), 0.0F}};
  }

  ATTNKIT_DEVICE float times(float state) const {
    return kPrecision == Precision::kFloat32 ? update(state, 0.0F) : high * state;
  }
};

/// Under one gate for each head.
template <Precision kPrecision>
struct HeadDecays {
  PerRow from_start, to_end;
  Square between;  ///< from the column's token to the row's, and 1 above the diagonal
  float log_total;

  ATTNKIT_DEVICE explicit HeadDecays(PerRow logs) {
    Square own = exp_of<kPrecision>(along_rows(logs));
    Decays<true> all(own);
    from_start = {all.from_start.at(0, 0), all.from_start.at(1, 0)};
    to_end = {all.to_end.at(0, 0), all.to_end.at(1, 0)};
    between = Decays<true>(square_of([&](int half, int column) {
                return row_in_square(half) > column_in_square(column) ? own.at(half, 0) : 1.0F;
              })).from_start;
    log_total = Decays<true>::total(along_rows(logs)).at(0, 0);
  }
};

/// Under a gate for each channel, q and k carry the decays, and the head has none.
struct NoDecays {
  PerRow from_start{1.0F, 1.0F}, to_end{1.0F, 1.0F};
  Square between = along_rows({1.0F, 1.0F});
  float log_total = 0.0F;

  ATTNKIT_DEVICE explicit NoDecays(PerRow) {}
};

}  // namespace attnkit::gpu::portable
