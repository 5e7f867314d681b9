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

/// Calls `use(values)` with a bias as an array of its own type.
template <class Element, class Use>
ATTNKIT_DEVICE void with_values(const ScoreArray& bias, Use use) {
  if (std::is_same_v<Element, float> || bias.dtype == DType::kFloat32) {
    use(static_cast<float*>(bias.data));
  } else {
    use(static_cast<Element*>(bias.data));
  }
}

/// scores = factor * scores + bias, with a read from global memory for each.
template <class Element, int kColumns, Axis kRows>
ATTNKIT_DEVICE void add_strided_bias(Accumulator<kColumns>& scores, float factor,
                                     const ScoreTile<kRows>& tile, const ScoreArray& bias) {
  with_values<Element>(bias, [&](const auto* values) {
    for_each_offset(scores, tile, bias, [&](float& score, std::int64_t offset, bool) {
      score = fmaf(score, factor, static_cast<float>(values[offset]));
    });
  });
}

/// scores = factor * scores + bias. The rows of `bias` are queries, and the warp's scores start at
/// `first_row` and `first_column` of it, or of its transpose.
template <Axis kRows, int kColumns, class Tile>
ATTNKIT_DEVICE void add_bias_tile(Accumulator<kColumns>& scores, float factor, const Tile& bias,
                                  int first_row, int first_column) {
  constexpr int kWidth = 16;
#pragma unroll
  for (int first = 0; first < kColumns; first += kWidth) {
    auto terms = widen(kRows == Axis::kQueries
                           ? bias.template load_rows<kWidth>(first_row, first_column + first)
                           : bias.template load_columns<kWidth>(first_row, first_column + first));
    scores.template columns<kWidth>(first).for_each([&](float& score, int half, int column) {
      score = fmaf(score, factor, terms.at(half, column));
    });
  }
}

/// tanh(scale * scores / softcap). The hardware's is good enough for 16-bit results only, and
/// others ask for `kExact`.
template <bool kExact, int kColumns>
ATTNKIT_DEVICE void cap(Accumulator<kColumns>& scores, float scale, float softcap) {
  const float to_unit = kExact ? scale / softcap : __fdividef(scale, softcap);
  scores.for_each([&](float& score, int, int) {
    score = kExact ? tanhf(score * to_unit) : fast_tanh(score * to_unit);
  });
}

/// Never fused with what follows, so that the forward's and the backward's round alike.
template <int kColumns>
ATTNKIT_DEVICE void scale_by(Accumulator<kColumns>& scores, float factor) {
  scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, factor); });
}

/// The modifiers of one head of one sequence. Each of them is one multiply-add at most, and the
/// last factor is left to the exponential. A score has the same bits for any `kFeatures`.
template <class Element, Features kFeatures>
class HeadModifiers {
 public:
  ATTNKIT_DEVICE HeadModifiers(const ScoreModifiers& all, const Sequence& sequence, int head)
      : all_(all) {
    if (has(Features::kAlibi)) slope_ = all.alibi_slopes.value(sequence.index, head);
    if (has(Features::kDropout)) stream_ = all.dropout_stream(sequence.index, head);
  }

  ATTNKIT_DEVICE bool has(Features parts) const { return all_.has<kFeatures>(parts); }

  /// Turns products into scores in the modifiers' `unit`, and returns the softcap's derivatives.
  /// `add_bias(factor)` makes the scores factor * scores + bias.
  template <int kColumns, Axis kRows, class AddBias>
  ATTNKIT_DEVICE Accumulator<kColumns> apply(Accumulator<kColumns>& scores,
                                             const ScoreTile<kRows>& tile, AddBias add_bias) const {
    Accumulator<kColumns> cap_slopes;
    float factor = all_.scale;
    if (has(Features::kSoftcap)) {
      cap<std::is_same_v<Element, float>>(scores, all_.scale, all_.softcap);
      scores.for_each([&](float capped, int half, int column) {
        cap_slopes.at(half, column) = 1.0F - capped * capped;
      });
      factor = all_.softcap;
    } else {
      cap_slopes.for_each([](float& slope, int, int) { slope = 1.0F; });
    }
    if (has(Features::kAlibi)) subtract_distances(scores, factor, tile), factor = 1.0F;
    if (has(kAnyBias)) add_bias(factor), factor = 1.0F;
    if (kFeatures == Features::kGeneral && factor != all_.unit) scale_by(scores, factor);
    return cap_slopes;
  }

  /// The same with the bias read from global memory.
  template <int kColumns, Axis kRows>
  ATTNKIT_DEVICE Accumulator<kColumns> apply(Accumulator<kColumns>& scores,
                                             const ScoreTile<kRows>& tile) const {
    return apply(scores, tile,
                 [&](float factor) { add_strided_bias<Element>(scores, factor, tile, all_.bias); });
  }

  /// Calls `visit(half, column, dropped)` for each weight. The whole warp calls it.
  template <int kColumns, Axis kRows, class Visit>
  ATTNKIT_DEVICE void for_each_draw(const ScoreTile<kRows>& tile, Visit visit) const {
    constexpr bool kByQuery = kRows == Axis::kQueries;
    const std::uint32_t threshold = all_.dropout_threshold << 16;
#pragma unroll
    for (int first = 0; first < kColumns; first += 16) {
      const int column = tile.first_column + first;
      const DropoutPatch patch =
          stream_.patch((kByQuery ? tile.first_row : column) + thread_row(),
                        (kByQuery ? column : tile.first_row) + thread_column());
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int half = corner % 2, far = corner / 2;
        const std::uint32_t pair =
            kByQuery ? patch.pairs[far][half] : transpose_pairs(patch.pairs[half][far]);
        visit(half, first + 8 * far, pair << 16 < threshold);
        visit(half, first + 8 * far + 1, pair < threshold);
      }
    }
  }

  /// Dropout, without the factor for the weights that are left.
  template <int kColumns, Axis kRows>
  ATTNKIT_DEVICE void drop(Accumulator<kColumns>& weights, const ScoreTile<kRows>& tile) const {
    if (!has(Features::kDropout)) return;
    for_each_draw<kColumns>(tile, [&](int half, int column, bool dropped) {
      if (dropped) weights.at(half, column) = 0.0F;
    });
  }

  ATTNKIT_DEVICE float dropout_rescale() const { return all_.dropout_rescale; }

 private:
  /// ALiBi. A thread's two rows have most of their distances in common.
  template <int kColumns, Axis kRows>
  ATTNKIT_DEVICE void subtract_distances(Accumulator<kColumns>& scores, float factor,
                                         const ScoreTile<kRows>& tile) const {
    const int lead = tile.sequence.position(tile.query(0, 0)) - tile.key(0, 0);
    const auto diagonal = static_cast<float>(kRows == Axis::kQueries ? lead : -lead);
    scores.for_each([&](float& score, int half, int column) {
      const float distance = fabsf(diagonal + static_cast<float>(8 * half - column));
      score = fmaf(score, factor, -__fmul_rn(slope_, distance));
    });
  }

  const ScoreModifiers& all_;
  float slope_ = 0.0F;
  DropoutStream stream_;
};

}  // namespace attnkit::gpu
