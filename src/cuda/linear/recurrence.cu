// The scan for heads too wide for the chunks: token by token in fp32. A block keeps 64 columns of a
// state in its registers: eight lanes share two columns, and take their rows four at a time in
// turn.
#include "cuda/linear/marks.cuh"
#include "cuda/linear/retention.cuh"
#include "cuda/ptx/instructions.cuh"

namespace attnkit::gpu::linear {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kLanesPerColumn = 8, kRowsPerTurn = 4 * kLanesPerColumn;
/// Each warp fetches one token of a batch, and later writes that token's output.
constexpr int kBatch = kWarps;
static_assert(kRecurrenceColumns == 2 * kThreads / kLanesPerColumn);

ATTNKIT_DEVICE float2 operator*(float a, float2 b) { return {a * b.x, a * b.y}; }
ATTNKIT_DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

struct RecurrenceParams {
  ScanPlan plan;
  TokenValues q, k, v, out;
};

template <bool kChannels>
class Recurrence {
 public:
  /// In reverse, a token's decay waits for the next token's turn.
  struct alignas(16) Token {
    float q[kMaxGpuDim], k[kMaxGpuDim];  ///< normalised, and q scaled
    Retention kept[kChannels ? kMaxGpuDim : 2];
    float2 values[kWarpSize];  ///< the output takes their place
    float beta, q_dot_k;

    ATTNKIT_DEVICE Retention kept_by(int row) const { return kept[kChannels ? row : 0]; }
  };

  ATTNKIT_DEVICE Recurrence(const RecurrenceParams& params, const Piece& piece, int first_column)
      : params_(params), plan_(params.plan), piece_(piece), first_column_(first_column) {}

  ATTNKIT_DEVICE void run(Token* batch) {
    const HeadState entering = plan_.entering(piece_);
    for_each_element(
        [&](float& value, int row, int column) { value = plan_.element(entering, row, column); });

    const int batches = ceil_div(piece_.tokens.size(), kBatch), warp = threadIdx.x / kWarpSize;
    for (int rank = 0; rank < batches; ++rank) {
      const int first = piece_.tokens.begin + (plan_.reverse ? batches - 1 - rank : rank) * kBatch;
      const int count = min(kBatch, piece_.tokens.end - first);
      save_before({first, first + count});
      if (warp < count) fetch(batch[warp], first + warp);
      prefetch(first + warp + (plan_.reverse ? -kBatch : kBatch));
      __syncthreads();
      if (plan_.rule.is_delta()) {
        plan_.reverse ? take<true, true>(batch, count) : take<true, false>(batch, count);
      } else {
        plan_.reverse ? take<false, true>(batch, count) : take<false, false>(batch, count);
      }
      __syncthreads();
      if (warp < count && plan_.output != Output::kNone) emit(batch[warp], first + warp);
    }

    if (piece_.comes_last(false)) save_marks(piece_.tokens.end);
    save(plan_.leaving(piece_), plan_.columns(piece_), piece_.tokens.begin);
    if (plan_.summary_decays != nullptr && first_column_ == 0 && warp == 0) sum_decays();
  }

 private:
  static constexpr int kRows = kMaxGpuDim / kLanesPerColumn;

  ATTNKIT_DEVICE int rows() const { return round_up(plan_.dim, kRowsPerTurn); }
  ATTNKIT_DEVICE static int pair() { return threadIdx.x / kLanesPerColumn; }

  /// Calls `visit(two values, row)`, also for some rows of zeros past the last.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_row(Visit visit) {
#pragma unroll
    for (int turn = 0; turn < kRows / 4; ++turn) {
      if (turn > 0 && turn * kRowsPerTurn >= plan_.dim) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(state_[4 * turn + i], turn * kRowsPerTurn + threadIdx.x % kLanesPerColumn * 4 + i);
      }
    }
  }

  template <class Visit>
  ATTNKIT_DEVICE void for_each_element(Visit visit) {
    for_each_row([&](float2& values, int row) {
      visit(values.x, row, first_column_ + 2 * pair());
      visit(values.y, row, first_column_ + 2 * pair() + 1);
    });
  }

  /// The decay that comes before `token` in the order of the scan.
  ATTNKIT_DEVICE Retention decay_before(int token, int row) const {
    const int own = token + plan_.reverse;
    const bool decays = own < piece_.tokens.end && row < plan_.dim;
    if (!decays) return {1.0F, 0.0F};
    if (!kChannels && !plan_.rule.log_gate.exist()) return by_slope_;
    return Retention::of(plan_.rule.log_decay(piece_.sequence, own, piece_.head, row));
  }

  /// Returns the lane's parts of q · q, k · k and q · k.
  template <class Element>
  ATTNKIT_DEVICE float3 fetch_rows(Token& to, int token) const {
    const auto row_of = [&](const TokenValues& array, int head) {
      const auto* first =
          reinterpret_cast<const Element*>(array.address(piece_.sequence, token, head));
      return [&array, first](int at) -> float {
        return at < array.rows.columns ? __ldg(first + at * array.column_stride) : Element{};
      };
    };
    const auto qs = row_of(params_.q, key_head_), ks = row_of(params_.k, key_head_),
               vs = row_of(params_.v, piece_.head);
    const int lane = lane_index(), column = first_column_ + 2 * lane;
    const float2 values{vs(column), vs(column + 1)};
    float3 dots{};
#pragma unroll 2
    for (int first = 0; first < rows(); first += kWarpSize) {
      const int row = first + lane;
      const float q = qs(row), k = ks(row);
      to.q[row] = q, to.k[row] = k;
      dots = {fmaf(q, q, dots.x), fmaf(k, k, dots.y), fmaf(q, k, dots.z)};
    }
    to.values[lane] = values;
    return dots;
  }

  ATTNKIT_DEVICE void fetch(Token& to, int token) const {
    const UpdateRule& rule = plan_.rule;
    const Sequence& sequence = piece_.sequence;
    const int lane = lane_index();
    const Fetched beta = rule.beta.fetch(sequence, token, piece_.head);
    auto [q_q, k_k, q_k] = params_.q.dtype == DType::kFloat32 ? fetch_rows<float>(to, token)
                           : params_.q.dtype == DType::kFloat16
                               ? fetch_rows<__half>(to, token)
                               : fetch_rows<__nv_bfloat16>(to, token);
#pragma unroll 1
    for (int row = lane; row < (kChannels ? rows() : 1); row += kWarpSize)
      to.kept[row] = decay_before(token, row);
    float of_q = 1.0F, of_k = 1.0F;
    if (rule.normalizes) {
      of_q = inverse_norm(sum_over<kWarpSize>(q_q)), of_k = inverse_norm(sum_over<kWarpSize>(k_k));
      if (first_column_ == 0 && piece_.head % rule.group == 0 && lane < 2) {
        plan_.inverse_norms.write(lane == 0 ? of_q : of_k, sequence, token, key_head_, lane);
      }
    }
    of_q *= rule.scale;
#pragma unroll 1
    for (int row = lane; row < plan_.dim; row += kWarpSize) to.q[row] *= of_q, to.k[row] *= of_k;
    if (plan_.reverse) q_k = sum_over<kWarpSize>(q_k);

    if (lane == 0) to.q_dot_k = q_k * of_q * of_k, to.beta = rule.strength(beta);
  }

  /// Eight lanes for each array.
  ATTNKIT_DEVICE void prefetch(int token) const {
    if (!piece_.tokens.contains(token)) return;
    const int kind = lane_index() / 8, column = lane_index() % 8 * 32;

    const TokenValues& array = kind == 0   ? params_.q
                               : kind == 1 ? params_.k
                               : kind == 2 ? params_.v
                                           : plan_.rule.log_gate;
    const int at = kind == 2 ? first_column_ + column : column;
    if (!array.exist() || at >= array.rows.columns) return;
    prefetch_to_l2(array.address(piece_.sequence, token, kind < 2 ? key_head_ : piece_.head, at));
  }

  ATTNKIT_DEVICE void emit(const Token& from, int token) const {
    const float2 out = from.values[lane_index()];
    const int column = first_column_ + 2 * lane_index();
    if (column < plan_.v_dim) params_.out.write(out.x, piece_.sequence, token, piece_.head, column);
    if (column + 1 < plan_.v_dim) {
      params_.out.write(out.y, piece_.sequence, token, piece_.head, column + 1);
    }
  }

  /// The sum over all rows of `weight(row)` times the state.
  template <class Weight>
  ATTNKIT_DEVICE float2 read(Weight weight) {
    float2 sum{};
    for_each_row([&](float2 values, int row) {
      sum = {fmaf(weight(row), values.x, sum.x), fmaf(weight(row), values.y, sum.y)};
    });
    return {sum_over<kLanesPerColumn>(sum.x), sum_over<kLanesPerColumn>(sum.y)};
  }

  template <bool kDelta, bool kReverse>
  ATTNKIT_DEVICE void take(Token* batch, int count) {
#pragma unroll 1
    for (int at = 0; at < count; ++at) {
      Token& token = batch[kReverse ? count - 1 - at : at];
      if (kChannels || token.kept_by(0).clears()) [[unlikely]] {
        __syncwarp();  // makes this a branch
        for_each_row([&](float2& values, int row) {
          if (token.kept_by(row).clears()) values = {};
        });
      }
      const float2 v = token.values[pair()];
      const float2 out =
          kReverse ? take_backwards<kDelta>(token, v) : take_forwards<kDelta>(token, v);
      __syncwarp();
      if (threadIdx.x % kLanesPerColumn == 0) token.values[pair()] = out;
    }
  }

  /// What k reads of the decayed state.
  ATTNKIT_DEVICE float2 recall(const Token& token) {
    if (kChannels) return read([&](int row) { return token.k[row] * token.kept_by(row).factor(); });
    return token.kept_by(0).factor() * read([&](int row) { return token.k[row]; });
  }

  template <class Term>
  ATTNKIT_DEVICE void update(const Token& token, Term term_of) {
    for_each_row([&](float2& values, int row) {
      const Retention kept = token.kept_by(row);
      const float2 term = term_of(row);
      values = {kept.update(values.x, term.x), kept.update(values.y, term.y)};
    });
  }

  template <bool kDelta>
  ATTNKIT_DEVICE float2 take_forwards(const Token& token, float2 v) {
    const float2 residual = kDelta ? v + -1.0F * recall(token) : v;
    const float2 written = kDelta ? token.beta * residual : v;
    update(token, [&](int row) { return token.k[row] * written; });
    if (plan_.output != Output::kUsual) return residual;
    return read([&](int row) { return token.q[row]; });
  }

  template <bool kDelta>
  ATTNKIT_DEVICE float2 take_backwards(const Token& token, float2 d_out) {
    const float2 w = token.q_dot_k * d_out + recall(token), erased = -token.beta * w;
    update(token, [&](int row) {
      return kDelta ? token.q[row] * d_out + token.k[row] * erased : token.q[row] * d_out;
    });
    return kDelta ? UpdateRule::stored_share(token.beta) * w : w;
  }

  /// In reverse, the decay of `last_token` is still to be applied.
  ATTNKIT_DEVICE void save(HeadState to, int columns, int last_token) {
    if (to.data == nullptr) return;
    const bool settles = plan_.reverse && last_token < piece_.tokens.end;
    for_each_element([&](float value, int row, int column) {
      if (row < plan_.dim && column < columns) to.at(row, column) = value;
    });
    if (!settles) return;
    const int column = first_column_ + 2 * pair();
#pragma unroll 1
    for (int i = 0; i < kRows; ++i) {
      const int row = i / 4 * kRowsPerTurn + threadIdx.x % kLanesPerColumn * 4 + i % 4;
      if (row >= plan_.dim) break;
      const Retention kept = decay_before(last_token - 1, row);
      for (int at = column; at < min(column + 2, columns); ++at) {
        to.at(row, at) = kept.update(kept.unless_cleared(to.at(row, at)), 0.0F);
      }
    }
  }

  ATTNKIT_DEVICE void save_marks(int tokens) {
    for_each_mark(plan_, piece_, tokens, [&](HeadState to) { save(to, plan_.v_dim, tokens); });
  }

  ATTNKIT_DEVICE void save_before(Range tokens) {
    save_marks(tokens.begin);
    const Snapshots& snapshots = plan_.snapshots;
    if (const int index = snapshots.due(piece_.sequence, tokens, plan_.reverse); index >= 0) {
      save({snapshots.column<float>(index, piece_.head, 0), 1, plan_.dim}, plan_.v_dim, tokens.end);
    }
  }

  ATTNKIT_DEVICE void sum_decays() const {
    double sum = 0.0;
    for (int at = piece_.tokens.begin + lane_index(); at < piece_.tokens.end; at += kWarpSize) {
      sum += plan_.rule.log_decay(piece_.sequence, at, piece_.head);
    }
    plan_.summary_decays[blockIdx.x / plan_.column_blocks] =
        sum_over<kWarpSize>(static_cast<float>(sum));
  }

  const RecurrenceParams& params_;
  const ScanPlan& plan_;
  const Piece& piece_;
  int first_column_, key_head_ = piece_.head / plan_.rule.group;
  Retention by_slope_ = Retention::of(UpdateRule::bounded(-plan_.rule.slope(piece_.head)));
  float2 state_[kRows];
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads)
    recurrence_kernel(const __grid_constant__ RecurrenceParams params) {
  extern __shared__ float4 memory[];
  const Piece piece = params.plan.piece_of(blockIdx.x);
  const int first_column = blockIdx.x % params.plan.column_blocks * kRecurrenceColumns;
  if (first_column >= params.plan.columns(piece)) return;
  Kernel(params, piece, first_column).run(reinterpret_cast<typename Kernel::Token*>(memory));
}

}  // namespace

void scan_by_recurrence(const Scan& scan, const ScanPlan& plan, Queue& queue) {
  const RecurrenceParams params{plan, TokenValues::of(scan.q), TokenValues::of(scan.k),
                                TokenValues::of(scan.v), TokenValues::of(scan.out)};
  with_constant<false, true>(plan.rule.gates_channels, [&](auto channels) {
    using Kernel = Recurrence<channels()>;
    queue.launch(recurrence_kernel<Kernel>,
                 {plan.blocks(), kThreads, kBatch * sizeof(typename Kernel::Token)}, params);
  });
}

}  // namespace attnkit::gpu::linear
