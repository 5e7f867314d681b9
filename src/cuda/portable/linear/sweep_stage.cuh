// A stage of a sweep in shared memory, and what warps make of its chunks for all
// channels: M, M' and the tokens' factors.
#pragma once

#include "cuda/portable/linear/span.cuh"

namespace attnkit::gpu::portable {

template <SweepTuning kTuning>
struct SweepStage {
  static constexpr Precision kPrecision = kTuning.precision;
  static constexpr int kTokens = kTuning.chunks() * kChunk;
  static constexpr int kPasses = kTuning.gates_channels ? 4 : 1;

  struct Chunk {
    TokenTile<kPrecision, kChunk, 2 * kPasses * kChunk> pairs;
    TokenFactors of_roles[kRoles];  ///< what multiplies a role's terms with a state
    TokenFactors own_pairs;
    Kept<kPrecision> kept;

    /// Of M or M', with the pairs of one pass of `Decays`.
    ATTNKIT_DEVICE static int column_of(Role reader, int size) {
      return (2 * highest_bit(size) + reader) * kChunk;
    }
  };

  using KeyTile = TokenTile<kPrecision, kTokens, kTuning.dim>;

  /// Between sweeps, a snapshot passes through these.
  KeyTile q, k, dq, dk;
  TokenTile<kPrecision, kTokens, kTuning.columns> values[kRoles];
  Chunk chunks[kTuning.chunks()];
  float d_beta[kSweptSpan];
  linear::Piece span;
  Slab slab;
};

/// A warp's job: one reading role of one chunk.
template <SweepTuning kTuning>
class PairMaker {
  using Stage = SweepStage<kTuning>;
  using Operand = Block<kTuning.precision>;

 public:
  /// Starts to fetch what the tokens have. The stage starts at token `first`.
  ATTNKIT_DEVICE PairMaker(const SpanParams& params, Stage& stage, int warp, int first)
      : params_(params),
        stage_(stage),
        slab_(stage.slab),
        role_(static_cast<Role>(warp / kTuning.chunks())),
        row_(warp % kTuning.chunks() * kChunk),
        first_(first + row_) {
    if (!has_a_job()) return;
    gates_ = {slab_.gates, first_};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 norms = slab_.inverse_norms(params.plan, first_ + row_in_square(half));
      of_q_.of[half] = norms.x, of_k_.of[half] = norms.y;
    }
  }

  /// The factors need no tile, but the pairs do.
  template <bool kWithPairs>
  ATTNKIT_DEVICE void make() const {
    if (!has_a_job()) return;
    const linear::UpdateRule& rule = params_.plan.rule;
    auto& chunk = stage_.chunks[row_ / kChunk];
    const auto decays = gates_.decays(rule, slab_.gates, first_);
    const PerRow beta = gates_.strengths(rule), writer = beta * of_k_;
    const PerRow lacking{lacking_share(beta.of[0]), lacking_share(beta.of[1])};
    const PerRow reader = role_ == kQuery ? rule.scale * of_q_ : -1.0F * lacking * of_k_;
    chunk.of_roles[role_] = reader * decays.from_start;
    if (role_ == kQuery) {
      chunk.of_roles[kWriter] = writer * decays.to_end;
      if (lane_index() == 0) chunk.kept = Kept<kTuning.precision>::of(decays.log_total);
    }
    if constexpr (!kWithPairs) return;

    Square pairs{};
#pragma unroll(Operand::kIsExact ? 1 : 8)
    for (int column = 0; column < kTuning.columns; column += kChunk) {
      add_product(pairs, stage_.values[role_].left(row_, column),
                  stage_.values[kWriter].right(row_, column));
    }
    if (role_ == kQuery) {
      chunk.own_pairs = diagonal_of(pairs) * reader * writer;
    } else {
      add_to_d_beta(diagonal_of(pairs), beta);
      complete_dv(stage_.values[kEraser], row_, slab_.values[kEraser], first_, lacking);
    }
    pairs = pairs * along_rows(reader) * down_columns(writer) * decays.between;
#pragma unroll
    for (int size = 1; size < 1 << Stage::kPasses; size *= 2) {
      const auto has = [&](int i, int j) {
        return kTuning.gates_channels ? is_in_pass(i, j, size) : i > j;
      };
      chunk.pairs.put(Operand::of(only(pairs, has)), 0, chunk.column_of(role_, size));
    }
  }

 private:
  ATTNKIT_DEVICE bool has_a_job() const {
    return role_ == kQuery || (role_ == kEraser && params_.plan.rule.is_delta());
  }

  /// d_beta is W · Z.
  ATTNKIT_DEVICE void add_to_d_beta(PerRow stored_dots, PerRow beta) const {
    const int half = lane_index() % kLanesPerRow, token = first_ + row_in_square(half);
    if (half > 1) return;
    const linear::GradientPlan& plan = params_.plan;
    float& sum = stage_.d_beta[token - stage_.span.tokens.begin];
    sum = (half == 0 ? stored_dots.of[0] : stored_dots.of[1]) /
              plan.rule.stored_share(half == 0 ? beta.of[0] : beta.of[1]) +
          (slab_.starts_head ? 0.0F : sum);
    if (slab_.ends_head) plan.d_beta.write(sum, stage_.span.sequence, token, slab_.head);
  }

  const SpanParams& params_;
  Stage& stage_;
  const Slab& slab_;
  Role role_;
  int row_, first_;
  TokenGates<kTuning.precision, kTuning.gates_channels> gates_;
  PerRow of_q_, of_k_;
};

}  // namespace attnkit::gpu::portable
