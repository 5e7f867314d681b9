// Applies softcap, ALiBi and the bias to a tile of scores, and draws its dropout.
#pragma once

#include <algorithm>

#include "cpu/key_source.h"
#include "cpu/panel.h"
#include "cpu/tile_sets.h"

namespace attnkit::cpu {

template <class T>
void load_bias(const TileKernels<T>& kernels, const TensorView& bias, const Panel& panel,
               const KeyList& keys, const Extent& extent, Tile<T>& tile) {
  const ArrayRows rows = panel.scores_in(bias, keys.first, extent.keys.end);
  if (keys.listed == nullptr) return kernels.load_columns(rows, 1, &tile);
  for (int place = extent.keys.begin; place < extent.keys.end; ++place) {
    std::ranges::fill(tile.at[place], 0);
    for (int row = 0; row < panel.rows; ++row) {
      tile.at[place][row] = read_real<T>(rows.starts[row], rows.dtype, keys[place] * rows.step);
    }
  }
}

/// One worker's. The tiles that it returns last until the next call.
template <class T>
class ScoreModifiers {
 public:
  ScoreModifiers(const AttentionProblem& problem, const TileKernels<T>& kernels, bool finds_bends)
      : problem_(problem),
        kernels_(kernels),
        finds_bends_(finds_bends && problem.softcap != 0),
        work_(allocate<WorkTiles>(1)) {}

  [[nodiscard]] bool change_scores() const {
    return problem_.softcap != 0 || problem_.alibi_slopes || problem_.bias;
  }

  [[nodiscard]] PerRow<T> alibi_slopes(const Panel& panel) const {
    PerRow<T> slopes{};
    for (int row = 0; problem_.alibi_slopes && row < panel.rows; ++row) {
      slopes.at[row] =
          read_at<T>(*problem_.alibi_slopes, {panel.unit->sequence.index, panel.head(row)});
    }
    return slopes;
  }

  /// Returns the derivatives of the softcap, if there is one.
  const Tile<T>* apply(const Panel& panel, const PerRow<T>& alibi_slopes, const KeyList& keys,
                       const Extent& extent, Tile<T>& scores) const {
    WorkTiles& work = work_[0];
    if (problem_.softcap != 0) kernels_.softcap(scores, extent, softcap(), work.cap_slopes);
    if (finds_bends_) {
      // In two steps, as the square of the cap may leave the range of `T`.
      work.cap_bends = scores;
      kernels_.scale(work.cap_bends, extent, 1 / softcap());
      kernels_.scale(work.cap_bends, extent, -2 / softcap());
    }
    if (problem_.alibi_slopes) {
      keys.for_each_run(extent.keys, [&](Range places, int origin) {
        kernels_.alibi(scores, {places, panel.rows}, alibi_slopes, diagonals(panel, origin));
      });
    }
    if (problem_.bias) {
      load_bias(kernels_, *problem_.bias, panel, keys, extent, work.bias);
      kernels_.add(scores, extent, work.bias);
    }
    return problem_.softcap != 0 ? &work.cap_slopes : nullptr;
  }

  /// The softcap's second derivatives over its first, if `apply` finds them.
  [[nodiscard]] Tile<T>* cap_bends() const { return finds_bends_ ? &work_[0].cap_bends : nullptr; }

  /// The factors for the weights, if there is dropout.
  [[nodiscard]] const Tile<T>* dropout(const Panel& panel, const KeyList& keys,
                                       const Extent& extent) const {
    if (problem_.dropout.probability == 0) return nullptr;
    WorkTiles& work = work_[0];
    if (keys.listed == nullptr) {
      kernels_.draw_dropout(dropout_of(panel, keys.first), panel.places, extent, work.dropout);
      return &work.dropout;
    }
    // The generator draws at once for the four keys that differ in these bits.
    constexpr int kInPatch = 9;
    for (int place = extent.keys.begin; place < extent.keys.end; ++place) {
      kernels_.draw_dropout(dropout_of(panel, keys[place] & ~kInPatch), panel.places,
                            {{0, 1}, panel.rows}, work.draws);
      std::ranges::copy(work.draws.at[keys[place] & kInPatch], work.dropout.at[place]);
    }
    return &work.dropout;
  }

 private:
  struct WorkTiles {
    Tile<T> cap_slopes, bias, dropout, draws, cap_bends;
  };

  /// Beyond these bounds the cap or its inverse would leave fp32's range, to no other effect.
  [[nodiscard]] T softcap() const {
    return static_cast<T>(std::clamp(problem_.softcap, 1e-30, 1e30));
  }

  [[nodiscard]] static PerRow<T> diagonals(const Panel& panel, int first_key) {
    PerRow<T> keys{};
    for (int row = 0; row < panel.rows; ++row) {
      keys.at[row] = static_cast<T>(panel.unit->sequence.position(panel.token(row)) - first_key);
    }
    return keys;
  }

  [[nodiscard]] DropoutTile dropout_of(const Panel& panel, int first_key) const {
    const auto& [probability, seed, offset] = problem_.dropout;
    return {seed + (offset != nullptr ? static_cast<std::uint64_t>(*offset) : 0), probability,
            panel.unit->sequence.index, first_key};
  }

  const AttentionProblem& problem_;
  const TileKernels<T>& kernels_;
  bool finds_bends_;
  Buffer<WorkTiles> work_;
};

}  // namespace attnkit::cpu
