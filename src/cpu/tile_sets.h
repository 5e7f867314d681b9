// Scratch tiles for the rows of a panel or the keys of a cell.
#pragma once

#include <cstring>

#include "cpu/kernels.h"
#include "cpu/scratch.h"

namespace attnkit::cpu {

/// The two ways in which a set of tiles holds vectors; see `Tile`.
enum class Lying : std::uint8_t { kAsRows, kAsColumns };

/// `count` vectors of length `dim` in one set of tiles.
template <class T>
struct Vectors {
  Tile<T>* tiles;
  int count, dim;
  Lying lying;

  [[nodiscard]] int parts() const { return tiles_for(dim); }

  /// What they take up of `tiles[part]`.
  [[nodiscard]] Extent extent(int part) const {
    const int length = min_of(dim - part * kTileSize, kTileSize);
    return lying == Lying::kAsRows ? Extent{{0, count}, length} : Extent{{0, length}, count};
  }

  [[nodiscard]] T& at(int vector, int d) const {
    auto& tile = tiles[d / kTileSize].at;
    return lying == Lying::kAsRows ? tile[vector][d % kTileSize] : tile[d % kTileSize][vector];
  }

  void scale(const TileKernels<T>& kernels, const PerRow<T>& factors) const {
    (lying == Lying::kAsRows ? kernels.scale_rows : kernels.scale_columns)(tiles, count, dim,
                                                                           factors);
  }

  void add(const TileKernels<T>& kernels, const Vectors& terms) const {
    for (int part = 0; part < parts(); ++part) {
      kernels.add(tiles[part], extent(part), terms.tiles[part]);
    }
  }

  [[nodiscard]] bool are_finite(const TileKernels<T>& kernels) const {
    for (int part = 0; part < parts(); ++part) {
      if (!kernels.is_finite(tiles[part], extent(part))) return false;
    }
    return true;
  }
};

/// So many sets of tiles, each holding 64 rows or columns of length `dim`.
template <class T>
class TileSets {
 public:
  TileSets(std::int64_t sets, int dim)
      : dim_(dim), set_size_(tiles_for(dim)), tiles_(allocate<Tile<T>>(sets * set_size_)) {}

  Tile<T>* operator[](std::int64_t set) const { return tiles_.get() + set * set_size_; }

  [[nodiscard]] Vectors<T> vectors(std::int64_t set, int count, Lying lying) const {
    return {(*this)[set], count, dim_, lying};
  }

  void clear(std::int64_t first, std::int64_t count) const {
    std::memset((*this)[first], 0, count * set_size_ * sizeof(Tile<T>));
  }

 private:
  int dim_, set_size_;
  Buffer<Tile<T>> tiles_;
};

}  // namespace attnkit::cpu
