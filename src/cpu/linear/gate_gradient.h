// The gradients of log_gate and slope.
//
// A token's gradient is the state before it times the gradient of that state. From one token to the
// next it changes by k · dk - q · dq. Rounding errors would add up along a whole sequence, so the
// sum starts afresh from the two states at each block.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/linear/scanner.h"

namespace attnkit::cpu::linear {

/// One worker's memory. It watches a piece's scan for dq, then the one for dk, and then writes.
template <class T>
class GateGradient {
 public:
  GateGradient(const LinearProblem& problem, const TileKernels<T>& kernels, int longest_piece)
      : problem_(problem),
        kernels_(kernels),
        tiles_per_state_(std::int64_t{tiles_for(problem.attention.qk_dim())} *
                         tiles_for(problem.attention.v_dim())),
        at_blocks_(ceil_div(longest_piece, kBlockTokens)),
        states_(allocate<Tile<T>>(std::ssize(at_blocks_) * tiles_per_state_)),
        as_query_(longest_piece),
        as_key_(longest_piece) {}

  Probes<T> probes_of_dq(const Piece& piece) {
    first_block_ = piece.tokens.begin / kBlockTokens;
    const auto keep = [this](int block, const StateTiles<T>& state) {
      std::copy_n(state.tiles, tiles_per_state_, state_at(block));
    };
    return {keep, &problem_.attention.q, as_query_.data()};
  }

  Probes<T> probes_of_dk() {
    const auto multiply = [this](int block, const StateTiles<T>& d_state) {
      at_blocks_[block - first_block_] =
          dot({state_at(block), d_state.dim, d_state.v_dim}, d_state);
    };
    return {multiply, &problem_.attention.k, as_key_.data()};
  }

  /// Returns the sum of the piece's gradients.
  [[nodiscard]] double write(const Piece& piece, const OptionalTensor& d_log_gate) const {
    double gradient = 0, total = 0;
    for (int at = 0; at < piece.tokens.size(); ++at) {
      const int token = piece.tokens.begin + at;
      if (at % kBlockTokens == 0) gradient = at_blocks_[at / kBlockTokens];
      if (resets(problem_, piece, token)) gradient = 0;
      if (d_log_gate) write_at(*d_log_gate, piece.index_of(token), gradient);
      total += gradient;
      gradient += static_cast<double>(as_key_[at]) - as_query_[at];
    }
    return total;
  }

 private:
  [[nodiscard]] Tile<T>* state_at(int block) const {
    return &states_[(block - first_block_) * tiles_per_state_];
  }

  [[nodiscard]] double dot(const StateTiles<T>& a, const StateTiles<T>& b) const {
    double sum = 0;
    for (int band = 0; band < tiles_for(a.dim); ++band) {
      const int rows = std::min(kTileSize, a.dim - band * kTileSize);
      for (int part = 0; part < tiles_for(a.v_dim); ++part) {
        const int columns = std::min(kTileSize, a.v_dim - part * kTileSize);
        PerRow<T> dots;
        kernels_.dot_columns(&a.band(band)[part], &b.band(band)[part], rows, columns, dots);
        sum = std::accumulate(dots.at, dots.at + columns, sum);
      }
    }
    return sum;
  }

  const LinearProblem& problem_;
  const TileKernels<T>& kernels_;
  std::int64_t tiles_per_state_;
  int first_block_ = 0;
  std::vector<double> at_blocks_;  ///< the gradient of each block's first token
  Buffer<Tile<T>> states_;
  std::vector<T> as_query_, as_key_;
};

}  // namespace attnkit::cpu::linear
