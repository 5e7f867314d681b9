// The update rule: the whole state decays by one factor at each token.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/kernels.h"
#include "cpu/linear/pieces.h"

namespace attnkit::cpu::linear {

/// Its exponential is already 0 in any dtype, and it keeps sums finite.
inline constexpr double kLogDecayFloor = -750;

inline double log_decay(const LinearProblem& problem, const Piece& piece, int token) {
  double value = problem.slope ? -read_at<double>(*problem.slope, {piece.head}) : 0.0;
  if (problem.log_gate) value += read_at<double>(*problem.log_gate, piece.index_of(token));
  return value < kLogDecayFloor ? kLogDecayFloor : value;
}

/// How much of the state that enters a piece is in the one that leaves it.
inline double kept_through(const LinearProblem& problem, const Piece& piece) {
  double level = 0;
  for (int token = piece.tokens.begin; token < piece.tokens.end; ++token) {
    level += log_decay(problem, piece, token);
  }
  return std::exp(level);
}

template <class T>
Retention<T> retention_of(double log_decay) {
  if (log_decay > -0.5) return {1, static_cast<T>(std::expm1(log_decay))};
  return {static_cast<T>(std::exp(log_decay)), 0};
}

/// The decays of each chunk of one piece in turn. Every factor is the exponential of a difference
/// of levels, never a quotient, so none overflows however strong the decay.
template <class T>
class ChunkDecay {
 public:
  Levels<T> levels{};
  PerRow<T> reads{};   ///< how much of the entering state each token sees
  PerRow<T> writes{};  ///< how much of each token's term is in the leaving state
  T kept = 1;          ///< how much of the entering state is

  void advance(const TileKernels<T>& kernels, const LinearProblem& problem, const Chunk& chunk) {
    double exact[kTileSize], total = 0;
    for (int row = 0; row < chunk.size(); ++row) {
      const double before = total;
      total += log_decay(problem, chunk.piece, chunk.token(row));
      exact[row] = chunk.reverse ? before : total;
    }
    for (int row = 0; row < chunk.size(); ++row) {
      reads.at[row] = levels.high.at[row] = static_cast<T>(exact[row]);
      levels.low.at[row] = static_cast<T>(exact[row] - levels.high.at[row]);
      writes.at[row] = static_cast<T>(total - exact[row]);
    }
    kernels.exponentiate(reads, chunk.size());
    kernels.exponentiate(writes, chunk.size());

    // Under one slope the factor would round the same way each time, so the next makes up for it.
    const double factor = std::exp(total) * shortfall_;
    kept = static_cast<T>(factor);
    shortfall_ = std::isnormal(kept) ? factor / kept : 1;
  }

 private:
  double shortfall_ = 1;
};

}  // namespace attnkit::cpu::linear
