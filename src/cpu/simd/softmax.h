// The online softmax and its gradient.
#pragma once

#include "cpu/simd/exp.h"

namespace attnkit::cpu::ATTNKIT_ISA {

/// How scores become weights when these keep the precision of `T`.
template <class T>
struct PreciseWeights {
  /// So many are summed apart, or a heavy key would round away the faint ones after it.
  static constexpr int kKeysPerSum = 8;

  /// The queries already hold the scale.
  static ATTNKIT_INLINE Vec<T> scaled(Vec<T> scores, T /*scale*/) { return scores; }
  static ATTNKIT_INLINE Vec<T> exp(Vec<T> x) { return ATTNKIT_ISA::exp<T, kWeightDepth<T>>(x); }
};

/// Passes over NaN, which reaches the result through the exponential instead.
template <class T>
ATTNKIT_INLINE Vec<T> max_over_keys(const Tile<T>& scores, Range keys, int row) {
  const auto score = [&](int key) { return load(&scores.at[key][row]); };
  // Four chains hide the latency of each comparison.
  const Vec<T> floor = splat(-kInfinity<T>);
  Vec<T> chains[4] = {floor, floor, floor, floor};
  int key = keys.begin;
  for (; key + 4 <= keys.end; key += 4) {
    for (int at = 0; at < 4; ++at) chains[at] = max(score(key + at), chains[at]);
  }
  for (; key < keys.end; ++key) chains[0] = max(score(key), chains[0]);
  return max(max(chains[0], chains[1]), max(chains[2], chains[3]));
}

// Scores stay in natural units and lose their maximum before anything else touches them, so the
// weight of the score that set it is exactly 1 however large the scores are, even in bf16.
template <class T, class Weights = PreciseWeights<T>>
void absorb(Tile<T>& scores, T scale, const Extent& extent, RunningSoftmax<T>& softmax) {
  const auto [keys, rows] = extent;
  for (int row = 0; row < rows; row += kLanes<T>) {
    const Vec<T> old_max = load(&softmax.max.at[row]);
    const Vec<T> tile_max = Weights::scaled(max_over_keys(scores, keys, row), scale);
    const Vec<T> new_max = max(tile_max, old_max);
    const Vec<T> shift = new_max == -kInfinity<T> ? Vec<T>{} : new_max;
    Vec<T> sum{};
    for (int key = keys.begin; key < keys.end;) {
      const int end = min_of((key | (Weights::kKeysPerSum - 1)) + 1, keys.end);
      Vec<T> part{};
#pragma GCC unroll 2
      for (; key < end; ++key) {
        const Vec<T> weight =
            Weights::exp(Weights::scaled(load(&scores.at[key][row]), scale) - shift);
        store(&scores.at[key][row], weight);
        part += weight;
      }
      sum += part;
    }
    const Vec<T> rescale = Weights::exp(old_max - shift);
    store(&softmax.max.at[row], new_max);
    store(&softmax.sum.at[row], load(&softmax.sum.at[row]) * rescale + sum);
    store(&softmax.rescale.at[row], rescale);
  }
}

template <class T, class Weights = PreciseWeights<T>>
void softmax_backward(Tile<T>& scores, T scale, Tile<T>& gradients, const Extent& extent,
                      const PerRow<T>& lse, const PerRow<T>& delta) {
  for_each_vector<T>(extent, [&](int key, int row) {
    const Vec<T> score = Weights::scaled(load(&scores.at[key][row]), scale);
    const Vec<T> probability = Weights::exp(score - load(&lse.at[row]));
    const Vec<T> centred = load(&gradients.at[key][row]) - load(&delta.at[row]);
    store(&scores.at[key][row], probability);
    store(&gradients.at[key][row], probability * centred);
  });
}

template <class T>
void exponentiate(Tile<T>& scores, const Extent& extent, const PerRow<T>& lse) {
  for_each_vector<T>(extent, [&](int key, int row) {
    T* at = &scores.at[key][row];
    store(at, PreciseWeights<T>::exp(load(at) - load(&lse.at[row])));
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
