// A stage of the scan in shared memory, and what a warp makes of one of its chunks before any state
// is needed: P, X and the tokens' factors.
#pragma once

#include "cuda/linear/substitution.cuh"
#include "cuda/portable/linear/gates.cuh"
#include "cuda/portable/linear/token_tile.cuh"

namespace attnkit::gpu::portable {

template <ScanTuning kTuning>
struct ScanStage {
  static constexpr Precision kPrecision = kTuning.precision;
  static constexpr bool kChannels = kTuning.gates_channels;
  static constexpr int kDim = kTuning.dim, kTokens = kTuning.chunks() * kChunk;

  using Operand = Block<kPrecision>;
  using KeyTile = TokenTile<kPrecision, kTokens, kDim>;

  /// q and k are not normalised in their tiles, so the factors have their norms too.
  struct Chunk {
    static constexpr int kP = 0, kHighX = kChunk, kLowX = 2 * kChunk;

    TokenTile<kPrecision, kChunk, 3 * kChunk> weights;
    alignas(16) float scratch[kChunk][kChunk + 4];
    alignas(16) Kept<kPrecision> kept[kChannels ? kDim : 1];
    TokenFactors query_reads, key_reads, writes, outs;
  };

  /// Gates for each channel are multiplied into q and k. k then reads as one tile, and writes as
  /// the other.
  KeyTile q, k[kChannels ? 2 : 1];
  TokenTile<kPrecision, kTokens, kTuning.columns> v;  ///< the output takes its place
  Chunk chunks[kTuning.chunks()];
  linear::Piece piece;
  TokenRows q_rows, k_rows, v_rows, out_rows;
  HeadGates gates;

  ATTNKIT_DEVICE KeyTile& writers() { return k[kChannels]; }
};

template <ScanTuning kTuning>
class ChunkSolver {
  using Stage = ScanStage<kTuning>;
  using Chunk = typename Stage::Chunk;
  using Operand = typename Stage::Operand;
  static constexpr Precision kPrecision = kTuning.precision;

 public:
  /// Starts to fetch the gates of the stage's chunk `number`, which starts at token `first`.
  ATTNKIT_DEVICE ChunkSolver(const linear::ScanPlan& plan, Stage& stage, int number, int first)
      : plan_(plan),
        stage_(stage),
        chunk_(stage.chunks[number]),
        row_(number * kChunk),
        first_(first),
        gates_(stage.gates, first) {
    if (Stage::kChannels) stage.gates.prefetch(first);
  }

  /// Once the stage's tiles are there. Returns the logarithm of the head's decay over the chunk.
  ATTNKIT_DEVICE float solve(bool saves_norms) {
    const linear::UpdateRule& rule = plan_.rule;
    if constexpr (Stage::kChannels) channel_gates_ = {stage_.gates, first_, 0};
    Square p{}, n{}, q_q{};
#pragma unroll(Operand::kIsExact ? 1 : 4)
    for (int channel = 0; channel < Stage::kDim; channel += kChunk) {
      const Operand q = stage_.q.left(row_, channel), k = stage_.k[0].right(row_, channel);
      add_product(p, q, k);                                // P = Q Kᵀ
      add_product(n, stage_.k[0].left(row_, channel), k);  // N = K Kᵀ
      if (rule.normalizes) add_product(q_q, q, stage_.q.right(row_, channel));
    }
    PerRow of_q{1.0F, 1.0F}, of_k{1.0F, 1.0F};
    if (rule.normalizes) {
      of_q = inverse_norms(q_q), of_k = inverse_norms(n);
      if (saves_norms) save_norms(of_q, of_k);
    }
    if constexpr (Stage::kChannels) decay_channels(p, n);

    const auto decays = gates_.decays(rule, stage_.gates, first_);
    const PerRow beta = gates_.strengths(rule), query = rule.scale * of_q;
    const PerRow left = -1.0F * (plan_.reverse ? beta * of_k : of_k),
                 right = plan_.reverse ? of_k : beta * of_k;
    chunk_.query_reads = query * decays.from_start;
    chunk_.key_reads = left * decays.from_start;
    chunk_.writes = right * decays.to_end;
    chunk_.outs = PerRow{rule.stored_share(beta.of[0]), rule.stored_share(beta.of[1])};
    if (!Stage::kChannels && lane_index() == 0) {
      chunk_.kept[0] = Kept<kPrecision>::of(decays.log_total);
    }

    const Square weights = decays.between * down_columns(right);
    p = only(p * weights * along_rows(query), [](int i, int j) { return i >= j; });
    chunk_.weights.put(Operand::of(p), 0, Chunk::kP);
    if (rule.is_delta()) {
      const auto x = TwoParts<kPrecision>::of(inverse(n * weights * along_rows(left)));
      chunk_.weights.put(x.high, 0, Chunk::kHighX);
      if (!Operand::kIsExact) chunk_.weights.put(x.low, 0, Chunk::kLowX);
    }
    return decays.log_total;
  }

 private:
  ATTNKIT_DEVICE static PerRow inverse_norms(const Square& gram) {
    const PerRow squares = diagonal_of(gram);
    return {linear::inverse_norm(squares.of[0]), linear::inverse_norm(squares.of[1])};
  }

  /// Each of a row's four lanes has one of the four.
  ATTNKIT_DEVICE void save_norms(PerRow of_q, PerRow of_k) const {
    float* norms = plan_.norms_saved_by(stage_.piece);
    const int side = lane_index() % 2, half = lane_index() / 2 % 2;
    const int token = first_ + row_in_square(half);
    if (norms == nullptr || token >= stage_.piece.tokens.end) return;
    const PerRow own = side == 0 ? of_q : of_k;
    norms[token * plan_.inverse_norms.rows.row_stride + side] = half == 0 ? own.of[0] : own.of[1];
  }

  /// Makes P and N anew below their diagonals, and multiplies the decays into q and k.
  ATTNKIT_DEVICE void decay_channels(Square& p, Square& n) {
    p = only(p, [](int i, int j) { return i == j; }), n = {};
#pragma unroll 1
    for (int channel = 0; channel < Stage::kDim; channel += kChunk) {
      const Square logs = channel_gates_.log_decays(stage_.gates, first_);
      channel_gates_ = {stage_.gates, first_, channel + kChunk};
      const Square q = stage_.q.values(row_, channel), k = stage_.k[0].values(row_, channel);
      const Decays<true> decays(exp_of<kPrecision>(logs), [&](int size, const Square& factors) {
        const auto has = [&](int i, int j) { return is_in_pass(i, j, size); };
        const Operand keys = Operand::of(k * factors);
        add_where(p, product(Operand::of(q * factors), keys), has);
        add_where(n, product(keys, keys), has);
      });
      __syncwarp();
      stage_.q.put(Operand::of(q * decays.from_start), row_, channel);
      stage_.k[0].put(Operand::of(k * decays.from_start), row_, channel);
      stage_.writers().put(Operand::of(k * decays.to_end), row_, channel);

      // Every row of the total is the same, so four of them take a column each.
      Square total = Decays<true>::total(logs);
      const int odd = thread_row() % 2, far = thread_row() / 2 % 2;
      const float own =
          far ? (odd ? total.at(0, 9) : total.at(0, 8)) : (odd ? total.at(0, 1) : total.at(0, 0));
      if (thread_row() < 4) {
        chunk_.kept[channel + column_in_square(8 * far + odd)] = Kept<kPrecision>::of(own);
      }
    }
  }

  /// (I - N)^-1 for the part of `n` below its diagonal.
  ATTNKIT_DEVICE Square inverse(Square n) const {
    auto& scratch = chunk_.scratch;
    const auto own = [&](int half, int column) -> float& {
      return scratch[row_in_square(half)][column_in_square(column)];
    };
    n.for_each([&](float value, int half, int column) { own(half, column) = value; });
    __syncwarp();
    const int row = lane_index() % kChunk;
    float x[kChunk];
    linear::solve_row(x, scratch, row);
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      if (lane_index() < kChunk) scratch[row][j] = x[j];
    }
    __syncwarp();
    return square_of(own);
  }

  const linear::ScanPlan& plan_;
  Stage& stage_;
  Chunk& chunk_;
  int row_, first_;
  TokenGates<kPrecision, Stage::kChannels> gates_;
  ChannelGates<true> channel_gates_;
};

}  // namespace attnkit::gpu::portable
