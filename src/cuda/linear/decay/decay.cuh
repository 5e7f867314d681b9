// The update rule: the whole state decays by one factor at each token.
#pragma once

#include "cuda/linear/kernels.h"
#include "cuda/ptx/fragment.cuh"

namespace attnkit::gpu::linear {

/// One factor, as the sum of two floats. The rounding error of one would be the same at every
/// token, and would add up over a long memory.
struct Retention {
  float high = 1.0F, low = 0.0F;

  ATTNKIT_DEVICE static Retention of(float log_decay) {
    if (log_decay > -0.5F) return {1.0F, expm1f(log_decay)};
    return {expf(log_decay), 0.0F};
  }

  /// Then the state is to be dropped, as an infinity in it would survive `update`.
  ATTNKIT_DEVICE bool clears() const { return high == 0.0F; }

  ATTNKIT_DEVICE float update(float state, float term) const {
    return fmaf(high, state, fmaf(low, state, term));
  }
};

/// The decays of a chunk. Every factor is the exponential of a difference of levels, never a
/// quotient, so none overflows however strong the decay.
class ChunkDecay {
 public:
  /// What a lane knows of its two tokens, in base 2.
  struct Sums {
    float2 through;  ///< from the chunk's first token up to and including each
    float total;
  };

  /// Called by a whole warp.
  ATTNKIT_DEVICE static Sums sum(const Gates& gates, const Piece& piece, int first_token) {
    const int token = first_token + 2 * lane_index();
    const float first = gates.log_decay(piece.sequence, piece.head, token) * kLog2E;
    const float second = gates.log_decay(piece.sequence, piece.head, token + 1) * kLog2E;
    const float through = sum_through_lane(first + second);
    return {{through - second, through}, __shfl_sync(kAllLanes, through, kWarpSize - 1)};
  }

  ATTNKIT_DEVICE void set(const Sums& sums, const ScanPlan& plan) {
    const auto [through, total] = sums;
    const float2 after{total - through.x, total - through.y};
    const float2 until_the_end = plan.reverse ? through : after;
    levels_[lane_index()] = plan.reverse ? after : through;
    writes_[lane_index()] = {fast_exp2(until_the_end.x) * plan.write_scale,
                             fast_exp2(until_the_end.y) * plan.write_scale};
    if (lane_index() == 0) kept_ = Retention::of(total / kLog2E).update(1.0F, 0.0F);
  }

  /// The levels of a thread's two tokens, when its warp's rows start at `first_row`.
  ATTNKIT_DEVICE PerRow levels(int first_row) const {
    const float* all = &levels_[0].x + first_row + thread_row();
    return {all[0], all[8]};
  }

  /// Turns products of the chunk's queries and keys into weights.
  ATTNKIT_DEVICE void weigh(Accumulator<kChunkTokens>& scores, int first_row,
                            const ScanPlan& plan) const {
    const PerRow own = levels(first_row);
    const int direction = plan.reverse ? -1 : 1;
    const int lead = (first_row + thread_row() - thread_column()) * direction;
    const float scale = plan.read_scale * plan.write_scale;
    scores.for_each([&](float& score, int half, int column) {
      const float2 pair = levels_[(thread_column() + column - column % 2) / 2];
      const float weight = fast_exp2(own.of[half] - (column % 2 == 0 ? pair.x : pair.y)) * scale;
      score = lead >= (column - 8 * half) * direction ? score * weight : 0.0F;
    });
  }

  /// How much of the entering state each of the thread's tokens sees.
  ATTNKIT_DEVICE PerRow reads(int first_row) const {
    const PerRow own = levels(first_row);
    return {fast_exp2(own.of[0]), fast_exp2(own.of[1])};
  }

  /// How much of an even token's term, and of the next one's, is in the leaving state.
  ATTNKIT_DEVICE float2 writes(int token) const { return writes_[token / 2]; }

  /// How much of the entering state is in the leaving one. Rounded once a chunk, it drifts by less
  /// than a 16-bit error in a million tokens.
  ATTNKIT_DEVICE float kept() const { return kept_; }

 private:
  float2 levels_[kWarpSize], writes_[kWarpSize];
  float kept_;
};

}  // namespace attnkit::gpu::linear
