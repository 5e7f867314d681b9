// Where the backward pass sums its gradients before they are rounded.
#pragma once

#include <algorithm>

#include "cpu/key_source.h"
#include "cpu/tile_sets.h"

namespace attnkit::cpu {

/// Running sums for so many panels (dq, as columns) and cells (dk and dv, as rows).
template <class T>
struct GradientSums {
  bool adds_dv_to_dk;  ///< `dv` is then empty, and its terms go to the first columns of `dk`
  TileSets<T> dq, dk, dv;

  GradientSums(const AttentionProblem& problem, const BackwardArrays& arrays, std::int64_t panels,
               std::int64_t cells)
      : adds_dv_to_dk(arrays.adds_dv_to_dk()),
        dq(panels, problem.qk_dim()),
        dk(cells, problem.qk_dim()),
        dv(cells, adds_dv_to_dk ? 0 : problem.v_dim()),
        v_dim_(problem.v_dim()) {}

  [[nodiscard]] Vectors<T> dq_at(std::int64_t place, int rows) const {
    return dq.vectors(place, rows, Lying::kAsColumns);
  }
  [[nodiscard]] Vectors<T> dk_at(std::int64_t place, int keys = kTileSize) const {
    return dk.vectors(place, keys, Lying::kAsRows);
  }
  [[nodiscard]] Vectors<T> dv_at(std::int64_t place, int keys = kTileSize) const {
    return {adds_dv_to_dk ? dk[place] : dv[place], keys, v_dim_, Lying::kAsRows};
  }

  /// Moves dk and dv of gathered keys from this one cell to the `sums` of the cells in `strip`.
  void scatter(const KeyList& keys, Strip strip, const GradientSums& sums) const {
    for (const auto gradient : {&GradientSums::dk, &GradientSums::dv}) {
      const auto target_of = [&](int place, int part) {
        return (sums.*gradient)[strip.place_of(keys[place] / kTileSize)][part]
            .at[keys[place] % kTileSize];
      };
      const Vectors<T> terms = (this->*gradient).vectors(0, keys.count, Lying::kAsRows);
      for (int part = 0; part < terms.parts(); ++part) {
        for (int place = 0; place < keys.count; ++place) {
          move_row(terms.tiles[part].at[place], target_of(place, part));
        }
        // A matrix unit also writes the rest of its last step of keys.
        for (int place = keys.count; place < round_up(keys.count, kTileSize / 2); ++place) {
          std::ranges::fill(terms.tiles[part].at[place], 0);
        }
      }
    }
  }

 private:
  static void move_row(T* __restrict terms, T* __restrict sums) {
    for (int d = 0; d < kTileSize; ++d) {
      sums[d] += terms[d];
      terms[d] = 0;
    }
  }

  int v_dim_;
};

}  // namespace attnkit::cpu
