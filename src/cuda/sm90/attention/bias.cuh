// A bias on its way through shared memory: tiles by TMA, or one value for each key.
#pragma once

#include "cuda/sm90/tile/roles.cuh"
#include "cuda/sm90/tile/tma.cuh"
#include "cuda/softmax/modifiers.cuh"

namespace attnkit::gpu::sm90 {

template <int kColumns>
ATTNKIT_DEVICE void add_row_bias(Accumulator<kColumns>& scores, float factor, PerRow bias) {
  scores.for_each([&](float& score, int half, int) { score = fmaf(score, factor, bias.of[half]); });
}

/// A key past the sequence's end gets the last one's value.
template <class Element>
ATTNKIT_DEVICE float bias_of_key(const ScoreArray& bias, const Sequence& sequence, int head,
                                 int key) {
  const std::int64_t offset =
      bias.offset(sequence.index, head) + min(key, sequence.k_len - 1) * bias.key_stride;
  float value;
  with_values<Element>(bias, [&](const auto* values) { value = values[offset]; });
  return value;
}

/// The forward's ring of biases. It has a warp of its own, and a stage outlasts that of its keys.
template <class Element, int kQueries, int kKeys, Features kFeatures>
struct BiasStages {
  static constexpr int kStages = 2;
  static constexpr Features kStaged = Features::kKeyBias | Features::kBias;

  static constexpr bool kHasTiles = has_any(kFeatures, Features::kBias);

  Maybe<kHasTiles, SharedTile<Element, kQueries, kKeys>> tiles[kStages];
  alignas(8) float by_key[kStages][kKeys];
  Ring<kStages> ring;

  ATTNKIT_DEVICE void load(RingWriter<kStages>& writer, const ScoreModifiers& modifiers,
                           const TensorMap& map, const Work& work, int first_key) {
    if (modifiers.has<kFeatures>(Features::kKeyBias)) {
      float* values = by_key[writer.acquire()];
#pragma unroll 2
      for (int key = lane_index(); key < kKeys; key += kWarpSize) {
        values[key] =
            bias_of_key<Element>(modifiers.bias, work.sequence, work.head, first_key + key);
      }
      writer.publish();
    } else if constexpr (kHasTiles) {
      writer.fill(sizeof(tiles[0]), [&](int stage, Mbarrier& done) {
        TmaRows(map, work.sequence, Axis::kQueries, work.head)
            .load_async(tiles[stage], work.first, done, first_key);
      });
    }
  }

  /// scores = factor * scores + bias, for the warp's rows from `first_row` of the tile on.
  ATTNKIT_DEVICE void add(RingReader<kStages>& reader, const ScoreModifiers& modifiers,
                          Accumulator<kKeys>& scores, float factor, int first_row) const {
    const int stage = reader.acquire();
    if (modifiers.has<kFeatures>(Features::kKeyBias)) {
      scores.for_each([&](float& score, int, int column) {
        score = fmaf(score, factor, value_of_column(by_key[stage], column));
      });
    } else if constexpr (kHasTiles) {
      add_bias_tile<Axis::kQueries>(scores, factor, tiles[stage], first_row, 0);
    }
    reader.release();
  }
};

}  // namespace attnkit::gpu::sm90
