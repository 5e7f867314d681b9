// Softcap, ALiBi, bias and dropout on a register tile of scores, or of their transpose.
#pragma once

#include "core/attention/dropout.h"
#include "cuda/softmax/modifiers.h"
#include "cuda/softmax/score_tile.cuh"

namespace attnkit::gpu {

/// Calls `visit(score, offset, inside)` with each score's offset in `array`. Scores that lie
/// outside the sequence get the offset of the nearest one inside.
template <int kColumns, Axis kRows, class Visit>
ATTNKIT_DEVICE void for_each_offset(Accumulator<kColumns>& scores, const ScoreTile<kRows>& tile,
                                    const ScoreArray& array, Visit visit) {
  constexpr bool kRowsAreQueries = kRows == Axis::kQueries;
  const std::int64_t row_stride = kRowsAreQueries ? array.query_stride : array.key_stride;
  const std::int64_t column_stride = kRowsAreQueries ? array.key_stride : array.query_stride;
  const int last_row = length_of(tile.sequence, kRows) - 1;
  const int last_column = length_of(tile.sequence, other(kRows)) - 1;
  const std::int64_t slice = array.offset(tile.sequence.index, tile.head);
  scores.for_each([&](float& score, int half, int offset) {
    const int row = tile.row(half), column = tile.column(offset);
    const int nearest_row = clamp_to(row, 0, last_row);  // a tile may also start before row 0
    visit(score, slice + nearest_row * row_stride + min(column, last_column) * column_stride,
          row == nearest_row && column <= last_column);
  });
}

template <class Stored, int kColumns, Axis kRows>
ATTNKIT_DEVICE void add_bias(Accumulator<kColumns>& scores, const ScoreTile<kRows>& tile,
                             const ScoreArray& bias) {
  const auto* values = static_cast<const Stored*>(bias.data);
  for_each_offset(scores, tile, bias, [&](float& score, std::int64_t offset, bool) {
    score += static_cast<float>(values[offset]);
  });
}

/// `cap_slopes` gets the softcap's derivative; a `softcap` of 0 is none. The hardware's tanh is
/// good enough for 16-bit results only, and others ask for `kExact`.
template <bool kExact = false, int kColumns>
ATTNKIT_DEVICE void scale_and_cap(Accumulator<kColumns>& scores, Accumulator<kColumns>& cap_slopes,
                                  float scale, float softcap) {
  if (softcap != 0.0F) {
    const float to_unit = kExact ? scale / softcap : __fdividef(scale, softcap);
    scores.for_each([&](float& score, int half, int column) {
      const float capped = kExact ? tanhf(score * to_unit) : fast_tanh(score * to_unit);
      cap_slopes.at(half, column) = 1.0F - capped * capped;
      score = softcap * capped;
    });
  } else {
    cap_slopes.for_each([](float& slope, int, int) { slope = 1.0F; });
    // Never fused with what follows, so that the forward's and the backward's round alike.
    scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, scale); });
  }
}

/// ALiBi. Each row's diagonal lies `diagonals` columns right of the thread's first.
template <int kColumns>
ATTNKIT_DEVICE void subtract_distances(Accumulator<kColumns>& scores, PerRow slopes,
                                       PerRow diagonals) {
  scores.for_each([&](float& score, int half, int column) {
    score -= slopes.of[half] * fabsf(diagonals.of[half] - static_cast<float>(column));
  });
}

/// Turns products into logits.
template <class Element, int kColumns, Axis kRows>
ATTNKIT_DEVICE void modify(Accumulator<kColumns>& scores, Accumulator<kColumns>& cap_slopes,
                           const ScoreTile<kRows>& tile, const ScoreModifiers& modifiers) {
  scale_and_cap<std::is_same_v<Element, float>>(scores, cap_slopes, modifiers.scale,
                                                modifiers.softcap);

  if (modifiers.alibi_slopes.data != nullptr) {
    const float slope = modifiers.alibi_slopes.value(tile.sequence.index, tile.head);
    const int lead = tile.sequence.position(tile.query(0, 0)) - tile.key(0, 0);
    const auto diagonal = static_cast<float>(kRows == Axis::kQueries ? lead : -lead);
    subtract_distances(scores, {slope, slope}, {diagonal, diagonal + 8.0F});
  }

  if (const ScoreArray& bias = modifiers.bias; bias.data != nullptr) {
    if (std::is_same_v<Element, float> || bias.dtype == DType::kFloat32) {
      add_bias<float>(scores, tile, bias);
    } else {
      add_bias<Element>(scores, tile, bias);
    }
  }
}

template <int kColumns, Axis kRows>
ATTNKIT_DEVICE void add_to_bias_gradient(Accumulator<kColumns>& d_logits,
                                         const ScoreTile<kRows>& tile, const ScoreArray& d_bias) {
  if (d_bias.data == nullptr) return;
  for_each_offset(d_logits, tile, d_bias, [&](float d_logit, std::int64_t offset, bool inside) {
    float* target = static_cast<float*>(d_bias.data) + offset;
    if (inside) asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(d_logit));
  });
}

/// Calls `visit(half, column, dropped)` for each weight, if dropout is on.
template <int kColumns, Axis kRows, class Visit>
ATTNKIT_DEVICE void for_each_draw(const ScoreTile<kRows>& tile, const ScoreModifiers& modifiers,
                                  Visit visit) {
  if (modifiers.dropout_threshold == 0) return;
  const std::uint64_t seed =
      modifiers.seed + (modifiers.seed_offset != nullptr ? *modifiers.seed_offset : 0);
#pragma unroll
  for (int index = 0; index < kColumns / 8; ++index) {
    const int column = index / 2 * 16 + index % 2;
    const DropoutPatch patch = dropout_patch(seed, tile.sequence.index, tile.head,
                                             tile.query(0, column), tile.key(0, column));
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int half = corner / 2, far = corner % 2;
      const auto draw = kRows == Axis::kQueries ? patch.draws[half][far] : patch.draws[far][half];
      visit(half, column + 8 * far, draw < modifiers.dropout_threshold);
    }
  }
}

/// The forward's dropout. Its epilogue scales the weights that are left.
template <int kColumns>
ATTNKIT_DEVICE void drop_weights(Accumulator<kColumns>& weights,
                                 const ScoreTile<Axis::kQueries>& tile,
                                 const ScoreModifiers& modifiers) {
  for_each_draw<kColumns>(tile, modifiers, [&](int half, int column, bool dropped) {
    if (dropped) weights.at(half, column) = 0.0F;
  });
}

}  // namespace attnkit::gpu
