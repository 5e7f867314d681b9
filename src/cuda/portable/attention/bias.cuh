// A bias on its way to the scores: through shared memory if its rows allow, or else score by score.
#pragma once

#include "cuda/portable/tile/shared_tile.cuh"
#include "cuda/softmax/modifiers.cuh"

namespace attnkit::gpu::portable {

template <class Element, int kQueries, int kKeys>
class StagedBias {
 public:
  /// Past the sequence's ends there are zeros.
  template <int kThreads>
  ATTNKIT_DEVICE void load(const ScoreModifiers& modifiers, const Sequence& sequence, int head,
                           int first_query, int first_key) {
    if (!is_staged(modifiers)) return;
    constexpr int kPieces = kKeys / 8;
    const ScoreArray& bias = modifiers.bias;
    const unsigned thread = unhoisted_thread();
    const int row = thread / kPieces, piece = thread % kPieces, key = first_key + 8 * piece;
    const int bytes = clamp_to(sequence.k_len - key, 0, 8) * int{sizeof(Element)};
    const Element* from = static_cast<const Element*>(bias.data) +
                          bias.offset(sequence.index, head) +
                          (first_query + row) * bias.query_stride + key;
#pragma unroll
    for (int down = 0; down < kQueries; down += kThreads / kPieces) {
      cp_async<16>(&tile_.piece(row + down, piece), from + down * bias.query_stride,
                   first_query + row + down < sequence.q_len ? bytes : 0);
    }
  }

  /// scores = factor * scores + bias, for scores from `row` and `column` on of this tile, or of its
  /// transpose.
  template <int kColumns, Axis kRows>
  ATTNKIT_DEVICE void add(Accumulator<kColumns>& scores, float factor,
                          const ScoreModifiers& modifiers, const ScoreTile<kRows>& tile, int row,
                          int column) const {
    if (is_staged(modifiers)) return add_bias_tile<kRows>(scores, factor, *this, row, column);
    add_strided_bias<Element>(scores, factor, tile, modifiers.bias);
  }

  template <int kCount>
  ATTNKIT_DEVICE auto load_rows(int row, int column) const {
    return load_block<false>(row + lane_index() % 16, column / 8 + lane_index() / 16);
  }

  template <int kCount>
  ATTNKIT_DEVICE auto load_columns(int column, int row) const {
    return load_block<true>(row + lane_index() % 8 + lane_index() / 16 * 8,
                            column / 8 + lane_index() / 8 % 2);
  }

 private:
  ATTNKIT_DEVICE static bool is_staged(const ScoreModifiers& modifiers) {
    return has_any(modifiers.features, Features::kBias);
  }

  template <bool kTransposed>
  ATTNKIT_DEVICE RegisterOperand<Element, 16> load_block(int row, int piece) const {
    RegisterOperand<Element, 16> block;
    ldmatrix<kTransposed>(block.pairs, const_cast<StagedBias*>(this)->tile_.piece(row, piece));
    return block;
  }

  SharedTile<Element, kQueries, kKeys> tile_;
};

/// For kernels with no room for a tile.
template <class Element>
struct StridedBias {
  template <int kThreads>
  ATTNKIT_DEVICE void load(const ScoreModifiers&, const Sequence&, int, int, int) {}

  template <int kColumns, Axis kRows>
  ATTNKIT_DEVICE void add(Accumulator<kColumns>& scores, float factor,
                          const ScoreModifiers& modifiers, const ScoreTile<kRows>& tile, int,
                          int) const {
    add_strided_bias<Element>(scores, factor, tile, modifiers.bias);
  }
};

template <class Element, int kDim, Features kFeatures, int kQueries, int kKeys>
using BiasSource = std::conditional_t<kFeatures == Features::kGeneral && stages_bias(kDim),
                                      StagedBias<Element, kQueries, kKeys>, StridedBias<Element>>;

}  // namespace attnkit::gpu::portable
