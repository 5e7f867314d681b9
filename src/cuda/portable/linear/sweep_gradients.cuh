// The gradients of q, k, beta and the gates. Given Z and dV, the rows of a state do not interact.
// So a warp takes 16 channels through a span, for a slab of value columns at a time: backwards with
// dS, for what tokens write, and then forwards with S, for what they read. Its squares have
// channels as rows and tokens as columns.
//
// A pair of tokens enters the gates' sums once in each sweep, and the two must cancel. So states
// are operands in two parts, and the sums take q and k as they were rounded for the products.
#pragma once

#include "cuda/portable/linear/gate_sums.cuh"

namespace attnkit::gpu::portable {

template <SweepTuning kTuning>
class SweepGradients {
  using Stage = SweepStage<kTuning>;
  static constexpr Precision kPrecision = kTuning.precision;
  static constexpr bool kChannels = kTuning.gates_channels;

 public:
  static constexpr int kThreads = kTuning.warps() * kWarpSize;
  static constexpr int kBlocks = kTuning.blocks_per_multiprocessor();

  struct Shared : Stage {
    HeadGateSums<kTuning.warps(), Stage::kTokens> gate_sums;
  };

  ATTNKIT_DEVICE SweepGradients(const SpanParams& params, Shared& shared)
      : params_(params),
        plan_(params.plan),
        shared_(shared),
        span_(shared.span),
        slab_(shared.slab) {}

  ATTNKIT_DEVICE void run() {
#pragma unroll 1
    for (int head = plan_.value_heads(span_).begin, column = 0;;) {
      shared_.slab.find(params_, span_, head, column, kTuning.columns);
      __syncthreads();
      take_snapshot</*kReverse=*/true>();
      sweep<true>();
      take_snapshot<false>();
      if (kChannels && slab_.ends_head) d_gate_ = sum_along_rows(d_gate_);
      sweep<false>();
      if (!kChannels && slab_.ends_head) shared_.gate_sums.write(plan_, span_, slab_);
      if (slab_.ends_span) return;
      head = slab_.head + slab_.ends_head;
      column = slab_.ends_head ? 0 : slab_.column + kTuning.columns;
      __syncthreads();
    }
  }

 private:
  using Operand = Block<kPrecision>;
  using Chunk = typename Stage::Chunk;

  /// Of one chunk. They wait in global memory between sweeps, as far as they are needed.
  enum Sum : std::uint8_t { kDk, kChange, kDq = kChannels ? 2 : 1 };

  /// The warp's rows of a chunk's q and k in the three roles, as they meet a state.
  struct Roles {
    Square factors[kRoles];
    Kept<kPrecision> kept[2];
  };

  ATTNKIT_DEVICE int channel() const { return warp_ * kChunk; }

  template <bool kReverse>
  ATTNKIT_DEVICE void sweep() {
    const int stages = ceil_div(span_.tokens.size(), Stage::kTokens);
    constexpr int kStep = kReverse ? -Stage::kTokens : Stage::kTokens;
    int first = span_.tokens.begin + (kReverse ? (stages - 1) * Stage::kTokens : 0);
    if constexpr (kChannels)
      gates_ = {slab_.gates, first + (kReverse ? Stage::kTokens - kChunk : 0), channel()};
#pragma unroll 1
    for (int left = stages; left > 0; --left, first += kStep) {
      for_each_tile([&](auto& tile, auto& rows) { tile.template load<kThreads>(rows, first); });
      const PairMaker<kTuning> maker(params_, shared_, warp_, first);
      if (kReverse) maker.template make<false>();
      await_tiles([&] {
        for_each_tile(
            [](auto& tile, const TokenRows& rows) { tile.template settle<kThreads>(rows); });
      });
      if (!kReverse) maker.template make<true>(), __syncthreads();
#pragma unroll 1
      for (int row = 0; row < Stage::kTokens; row += kChunk) {
        kReverse ? take_backwards(first, Stage::kTokens - kChunk - row) : take_forwards(first, row);
      }
      __syncthreads();
      if (!kChannels)
        shared_.gate_sums.gather(first - span_.tokens.begin, kReverse && slab_.starts_head);
      if (!kReverse && slab_.ends_span) {
        finish_rows<kThreads>(shared_.dq, shared_.q, slab_.dq, first, plan_.rule);
        finish_rows<kThreads>(shared_.dk, shared_.k, slab_.dk, first, plan_.rule);
      }
    }
  }

  /// The state is dS.
  ATTNKIT_DEVICE void take_backwards(int first, int row) {
    const int token = first + row;
    Square written{};  // dK = β e Z dSᵀ
    for_each_column([&](Square& state, int column) {
      const Operand z = shared_.values[kWriter].right(row, column);
      TwoParts<kPrecision>::of(state).for_each([&](auto& part) { add_product(written, part, z); });
    });
    const Roles roles = roles_of(row, log_decays(token, token - kChunk), [](int, const Square&) {});
    const Square q = rows_of(shared_.q, row), k = rows_of(shared_.k, row);
    keep(kDk, token, written * roles.factors[kWriter], slab_.starts_span);
    const Square change = written * Operand::of(k * roles.factors[kWriter]).values();
    if constexpr (kChannels) {
      keep(kChange, token, change, slab_.starts_head);
    } else {
      shared_.gate_sums.add(change, warp_, row);
    }

    decay(roles);  // dS = kept dS + Qᵀ (γ dO) - Kᵀ (γ dV)
    write(Operand::of(q * roles.factors[kQuery]), kQuery, row);
    if (plan_.rule.is_delta()) write(Operand::of(k * roles.factors[kEraser]), kEraser, row);
  }

  /// The state is S.
  ATTNKIT_DEVICE void take_forwards(int first, int row) {
    const int token = first + row;
    const bool is_delta = plan_.rule.is_delta();
    const Chunk& chunk = shared_.chunks[row / kChunk];

    Square read{}, erased{};  // dQ = γ dO Sᵀ, dK = -γ dV Sᵀ
    const auto read_state = [&](auto erases) {
      for_each_column([&](Square& state, int column) {
        const Operand d_out = shared_.values[kQuery].right(row, column);
        const Operand dv = erases ? shared_.values[kEraser].right(row, column) : Operand{};
        TwoParts<kPrecision>::of(state).for_each([&](auto& part) {
          add_product(read, part, d_out);
          if (erases) add_product(erased, part, dv);
        });
      });
    };
    is_delta ? read_state(std::true_type{}) : read_state(std::false_type{});

    const Square q = rows_of(shared_.q, row), k = rows_of(shared_.k, row);
    Square dq = chunk.own_pairs.columns() * k, dk = chunk.own_pairs.columns() * q, change{};
    const auto add_pairs = [&](int size, const Square& factors) {
      const Operand queries = Operand::of(q * factors), keys = Operand::of(k * factors);
      const int m = Chunk::column_of(kQuery, size), m_erased = Chunk::column_of(kEraser, size);
      const Square as_query = product(keys, chunk.pairs.right(0, m));  // dQ += M K
      Square as_writer = product(queries, chunk.pairs.template right<true>(0, m)),
             as_eraser{};  // dK += Mᵀ Q
      if (is_delta) {      // dK += M' K + M'ᵀ K
        add_product(as_eraser, keys, chunk.pairs.right(0, m_erased));
        add_product(as_writer, keys, chunk.pairs.template right<true>(0, m_erased));
      }
      dq = dq + as_query * factors;
      dk = dk + (as_writer + as_eraser) * factors;
      change = change + (as_writer - as_eraser) * keys.values() - as_query * queries.values();
    };
    if constexpr (!kChannels) add_pairs(1, along_rows({1.0F, 1.0F}));
    const Square logs = log_decays(token, token + kChunk);
    const Roles roles = roles_of(row, logs, add_pairs);

    dq = dq + read * roles.factors[kQuery];
    change = change - read * Operand::of(q * roles.factors[kQuery]).values();
    if (is_delta) {
      dk = dk + erased * roles.factors[kEraser];
      change = change - erased * Operand::of(k * roles.factors[kEraser]).values();
    }
    if constexpr (!kChannels) shared_.gate_sums.add(change, warp_, row);
    const Operand writers = Operand::of(k * roles.factors[kWriter]);

    // What was kept arrives during the last product.
    Square kept_dq{}, kept_dk{}, kept_change{};
    if (slab_.ends_span) kept_dk = kept_sum(kDk, token).read();
    if (slab_.ends_span && !slab_.starts_span) kept_dq = kept_sum(kDq, token).read();
    if (kChannels && slab_.ends_head) kept_change = kept_sum(kChange, token).read();
    decay(roles);
    write(writers, kWriter, row);  // S = kept S + Kᵀ (β e Z)
    if (slab_.ends_span) {
      shared_.dq.template put<true>(Operand::of(dq + kept_dq), row, channel());
      shared_.dk.template put<true>(Operand::of(dk + kept_dk), row, channel());
    } else {
      keep(kDq, token, dq, slab_.starts_span), keep(kDk, token, dk, false);
    }
    if constexpr (kChannels) {
      slab_.ends_head ? write_gates(change + kept_change, logs, token)
                      : keep(kChange, token, change, false);
    }
  }

  /// Of the chunk from token `first` on, which was fetched. It starts to fetch that at `next`.
  ATTNKIT_DEVICE Square log_decays(int first, int next) {
    if constexpr (!kChannels) return {};
    const Square logs = gates_.log_decays(slab_.gates, first);
    gates_ = {slab_.gates, next, channel()};
    return logs;
  }

  /// Gates for each channel also call `pass`, as `Decays` does.
  template <class Pass>
  ATTNKIT_DEVICE Roles roles_of(int row, const Square& logs, Pass pass) const {
    const Chunk& chunk = shared_.chunks[row / kChunk];
    const auto of = [&](Role role) { return chunk.of_roles[role].columns(); };
    if constexpr (!kChannels)
      return {{of(kQuery), of(kEraser), of(kWriter)}, {chunk.kept, chunk.kept}};
    const Decays<false> decays(exp_of<kPrecision>(logs), pass);
    Square total = Decays<false>::total(logs);
    return {{of(kQuery) * decays.from_start, of(kEraser) * decays.from_start,
             of(kWriter) * decays.to_end},
            {Kept<kPrecision>::of(total.at(0, 0)), Kept<kPrecision>::of(total.at(1, 0))}};
  }

  template <class Tile>
  ATTNKIT_DEVICE Square rows_of(const Tile& tile, int row) const {
    return tile.template values<true>(row, channel());
  }

  /// Calls `visit(block of the state, its first column)`.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_column(Visit visit) {
#pragma unroll
    for (int column = 0; column < kTuning.columns; column += kChunk) {
      visit(state_.template columns<kChunk>(column), column);
    }
  }

  ATTNKIT_DEVICE void decay(const Roles& roles) {
    state_.for_each([&](float& value, int half, int) { value = roles.kept[half].times(value); });
  }

  ATTNKIT_DEVICE void write(const Operand& keys, Role role, int row) {
    for_each_column([&](Square& state, int column) {
      add_product(state, keys, shared_.values[role].template right<true>(row, column));
    });
  }

  ATTNKIT_DEVICE RegisterImage<kChunk>& kept_sum(Sum sum, int token) const {
    const int chunk = (blockIdx.x * params_.kept_sums + sum) * params_.chunks +
                      (token - span_.tokens.begin) / kChunk;
    return reinterpret_cast<RegisterImage<kChunk>*>(params_.sums)[chunk * kTuning.warps() + warp_];
  }

  ATTNKIT_DEVICE void keep(Sum sum, int token, const Square& terms, bool are_first) const {
    RegisterImage<kChunk>& kept = kept_sum(sum, token);
    kept.write(are_first ? terms : terms + kept.read());
  }

  ATTNKIT_DEVICE void write_gates(const Square& change, Square logs, int first) {
    Square gradients = running_sums(change, d_gate_);
    const linear::TokenValues& array = plan_.d_log_gate;
    if (!array.exist()) return;
    const int token = first + thread_column(), own = channel() + thread_row();
    with_dtype(array.dtype, array.address(span_.sequence, token, slab_.head, own), [&](auto* to) {
      gradients.for_each([&](float gradient, int half, int column) {
        if (token + column >= span_.tokens.end || own + 8 * half >= plan_.dim) return;
        to[column * array.rows.row_stride + 8 * half * array.column_stride] =
            plan_.gate_gradient(gradient, logs.at(half, column));
      });
    });
  }

  /// Calls `visit(tile, its rows in memory)`.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_tile(Visit visit) const {
    visit(shared_.values[kWriter], slab_.values[kWriter]);
    visit(shared_.values[kQuery], slab_.values[kQuery]);
    if (plan_.rule.is_delta()) visit(shared_.values[kEraser], slab_.values[kEraser]);
    visit(shared_.q, slab_.q), visit(shared_.k, slab_.k);
  }

  /// S takes the place of dS at the same token, and leaves their product.
  template <bool kReverse>
  ATTNKIT_DEVICE void take_snapshot() {
    constexpr int kTiles = kTuning.columns / Stage::kTokens;
    static_assert(kTiles <= 4);
    typename Stage::KeyTile* const tiles[] = {&shared_.q, &shared_.k, &shared_.dq, &shared_.dk};
#pragma unroll
    for (int at = 0; at < kTiles; ++at) {
      tiles[at]->template load<kThreads>(slab_.snapshots[kReverse],
                                         slab_.column + at * Stage::kTokens);
    }
    await_tiles();
    PerRow overlap{};
    for_each_column([&](Square& state, int column) {
      Square stored = rows_of(*tiles[column / Stage::kTokens], column % Stage::kTokens);
      if (!kReverse) add_along_rows(overlap, state, stored);
      state = stored;
    });
    __syncthreads();
    if constexpr (kReverse) return;
    if constexpr (kChannels) {
      d_gate_ = slab_.starts_head ? overlap : d_gate_ + overlap;
    } else {
      shared_.gate_sums.add_overlap(overlap, slab_.starts_head);
    }
  }

  const SpanParams& params_;
  const linear::GradientPlan& plan_;
  Shared& shared_;
  const linear::Piece& span_;
  const Slab& slab_;
  const int warp_ = uniform(threadIdx.x / kWarpSize);
  ChannelGates<false> gates_;
  PerRow d_gate_;  // under gates for each channel: S · dS, and then the running sum from there
  Accumulator<kTuning.columns> state_;
};

template <SweepTuning kTuning>
void launch_sweeps(const linear::GradientArrays& arrays, const linear::GradientPlan& plan,
                   Queue& queue) {
  using Kernel = SweepGradients<kTuning>;
  SpanParams params = SpanParams::of(arrays, plan);
  const bool sweeps_again = plan.summed_heads > 1 || plan.v_dim > kTuning.columns;
  params.kept_sums = 1 + kTuning.gates_channels + sweeps_again;
  params.chunks = round_up(ceil_div(min_of(plan.spans.sequences.extent.q_len, kSweptSpan), kChunk),
                           kTuning.chunks());
  const std::int64_t floats = std::int64_t{params.kept_sums} * params.chunks * kChunk * kTuning.dim;
  // The sums of all blocks take no more memory than q, k, v and d_out.
  const std::int64_t affordable = 2 * (arrays.q.elements() + arrays.d_out.elements()) *
                                  size_of(arrays.q.dtype) / (floats * std::int64_t{sizeof(float)});
  const std::int64_t blocks =
      clamp_to<std::int64_t>(affordable, 1, resident_spans<Kernel>(plan, queue));
  params.sums = queue.scratch<float>(blocks * floats);
  launch_spans<Kernel>(params, blocks, queue);
}

}  // namespace attnkit::gpu::portable
