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

/// Whether the token forgets the state before it, even one that holds NaN or infinities.
inline bool resets(const LinearProblem& problem, const Piece& piece, int token) {
  return log_decay(problem, piece, token) == kLogDecayFloor;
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
  Tile<T> between{};       ///< how much of each key's term each row sees
  PerRow<T> reads{};       ///< how much of the entering state each token sees
  PerRow<T> writes{};      ///< how much of each token's term is in the leaving state
  T kept = 1;              ///< how much of the entering state is
  bool has_reset = false;  ///< whether any of the tokens `resets`

  void start_piece() {
    tokens_ = 0;
    shortfall_ = 1;
  }

  void advance(const TileKernels<T>& kernels, const LinearProblem& problem, const Chunk& chunk) {
    // Under one slope, chunks of one size decay alike.
    if (problem.log_gate || chunk.size() != tokens_) compute(kernels, problem, chunk);
    // The factor would then round the same way each time, so the next makes up for it.
    const double factor = exactly_kept_ * shortfall_;
    kept = static_cast<T>(factor);
    shortfall_ = std::isnormal(kept) ? factor / kept : 1;
  }

 private:
  void compute(const TileKernels<T>& kernels, const LinearProblem& problem, const Chunk& chunk) {
    tokens_ = chunk.size();
    has_reset = false;
    double exact[kTileSize], total = 0;
    for (int row = 0; row < tokens_; ++row) {
      const double before = total;
      const double step = log_decay(problem, chunk.piece, chunk.token(row));
      has_reset |= step == kLogDecayFloor;
      total += step;
      exact[row] = chunk.reverse ? before : total;
    }
    Levels<T> levels{};
    for (int row = 0; row < tokens_; ++row) {
      reads.at[row] = levels.high.at[row] = static_cast<T>(exact[row]);
      levels.low.at[row] = static_cast<T>(exact[row] - levels.high.at[row]);
      writes.at[row] = static_cast<T>(total - exact[row]);
    }
    kernels.decays_between(levels, tokens_, between);
    kernels.exponentiate(reads, tokens_);
    kernels.exponentiate(writes, tokens_);
    exactly_kept_ = std::exp(total);
  }

  int tokens_ = 0;
  double exactly_kept_ = 1, shortfall_ = 1;
};

}  // namespace attnkit::cpu::linear
