// Where the backward pass sums its gradients before they are rounded.
#pragma once

#include <algorithm>
#include <array>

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

 private:
  int v_dim_;
};

/// Takes the dk and dv of gathered keys to the sums of their cells. Until `finish`, a cell's tiles
/// hold each key's sum in one piece: memory serves that three times as fast as a piece in each
/// tile.
template <class T>
class KeyScatter {
 public:
  KeyScatter(const AttentionProblem& problem, const BackwardArrays& arrays, bool is_used)
      : terms_(problem, arrays, 0, is_used ? 1 : 0) {}

  /// Zeros, to which a tile's products add.
  [[nodiscard]] const GradientSums<T>& terms() const { return terms_; }

  void start() const {
    for (const auto gradient : kGradients) (terms_.*gradient).clear(0, 1);
  }

  /// `sums` has the cells of `strip`.
  void add(const KeyList& keys, Strip strip, const GradientSums<T>& sums) const {
    for (const auto gradient : kGradients) {
      const Vectors<T> terms = (terms_.*gradient).vectors(0, keys.count, Lying::kAsRows);
      const auto sum_of = [&](int place) {
        const int key = keys[min_of(place, keys.count - 1)];
        return piece((sums.*gradient)[strip.place_of(key / kTileSize)], terms, key % kTileSize);
      };
      const int keys_ahead = ceil_div(kPartsAhead, max_of(terms.parts(), 1));
      for (int place = 0; place < keys.count; ++place) {
        T *sum = sum_of(place), *ahead = sum_of(place + keys_ahead);
        for (int part = 0; part < terms.parts(); ++part) {
          move(terms.tiles[part].at[place], sum + part * kTileSize, ahead + part * kTileSize);
        }
      }
      // A matrix unit also writes the rest of its last step of keys.
      for (int place = keys.count; place < round_up(keys.count, kTileSize / 2); ++place) {
        for (int part = 0; part < terms.parts(); ++part) {
          std::ranges::fill(terms.tiles[part].at[place], 0);
        }
      }
    }
  }

  /// Lays the sums of a cell out as rows of tiles.
  void finish(const GradientSums<T>& sums, std::int64_t place) const {
    for (const auto gradient : kGradients) {
      const Vectors<T> copy = (terms_.*gradient).vectors(0, kTileSize, Lying::kAsRows);
      Tile<T>* tiles = (sums.*gradient)[place];
      std::copy_n(tiles, copy.parts(), copy.tiles);
      for (int key = 0; key < kTileSize; ++key) {
        for (int part = 0; part < copy.parts(); ++part) {
          std::copy_n(piece(copy.tiles, copy, key) + part * kTileSize, kTileSize,
                      tiles[part].at[key]);
        }
      }
    }
  }

 private:
  static constexpr std::array kGradients{&GradientSums<T>::dk, &GradientSums<T>::dv};
  static constexpr int kPartsAhead = 8;

  static T* piece(Tile<T>* cell, const Vectors<T>& like, int key) {
    return reinterpret_cast<T*>(cell) + key * like.parts() * kTileSize;
  }

  static void move(T* __restrict terms, T* __restrict sums, const T* ahead) {
    constexpr int kPerLine = 64 / sizeof(T);
    for (int d = 0; d < kTileSize; d += kPerLine) __builtin_prefetch(ahead + d, 1);
    for (int d = 0; d < kTileSize; ++d) {
      sums[d] += terms[d];
      terms[d] = 0;
    }
  }

  GradientSums<T> terms_;
};

}  // namespace attnkit::cpu
