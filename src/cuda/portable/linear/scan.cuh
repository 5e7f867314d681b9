// The scan in chunks of 16 tokens, with the formulas of sm90/linear/scan.cuh. At each stage a warp
// first prepares one chunk, and then takes its own columns of the state through all of them. Those
// are its rows, so that each result is the left side of the next product.
#pragma once

#include "cuda/linear/held_state.cuh"
#include "cuda/linear/marks.cuh"
#include "cuda/portable/linear/scan_stage.cuh"
#include "cuda/portable/tile/thread_block.cuh"

namespace attnkit::gpu::portable {

template <ScanTuning kTuning>
class Scan {
 public:
  using Stage = ScanStage<kTuning>;
  static constexpr int kThreads = ScanTuning::kWarps * kWarpSize;
  static constexpr int kBlocks = kTuning.blocks_per_multiprocessor(), kColumns = kTuning.columns;

  ATTNKIT_DEVICE Scan(const linear::ScanPlan& plan, Stage& stage, int first_column)
      : plan_(plan), stage_(stage), first_column_(first_column) {}

  ATTNKIT_DEVICE void run() {
    const linear::Piece& piece = stage_.piece;
    load_state();
    const int stages = ceil_div(piece.tokens.size(), Stage::kTokens);
    const int step = plan_.reverse ? -Stage::kTokens : Stage::kTokens;
    int first = piece.tokens.begin + (plan_.reverse ? (stages - 1) * Stage::kTokens : 0);
    double log_decay = 0.0;
#pragma unroll 1
    for (int left = stages; left > 0; --left, first += step) {
      for_each_tile([&](auto& tile, auto& rows) { tile.template load<kThreads>(rows, first); });
      const int own = warp_ % kTuning.chunks();
      save_before(first);
      ChunkSolver<kTuning> solver(plan_, stage_, own, first + own * kChunk);
      await_tiles([&] {
        for_each_tile([](auto& tile, auto& rows) { tile.template settle<kThreads>(rows); });
      });
      if (warp_ == own) log_decay += solver.solve(first_column_ == 0);
      __syncthreads();
      const int chunks = ceil_div(min(piece.tokens.end - first, Stage::kTokens), kChunk);
#pragma unroll 1
      for (int rank = 0; rank < chunks; ++rank) {
        plan_.reverse ? take_backwards(chunks - 1 - rank) : take_forwards(rank);
      }
      __syncthreads();
      if (plan_.output != Output::kNone) stage_.v.template store<kThreads>(stage_.out_rows, first);
    }
    if (piece.comes_last(false)) save_marks(piece.tokens.end);
    save(plan_.leaving(piece), plan_.columns(piece));
    if (plan_.summary_decays != nullptr && first_column_ == 0) sum_decays(log_decay);
  }

 private:
  using Output = linear::Output;
  using Operand = typename Stage::Operand;
  using Chunk = typename Stage::Chunk;
  using KeyTile = typename Stage::KeyTile;
  static constexpr Precision kPrecision = kTuning.precision;
  static constexpr int kDim = kTuning.dim, kParts = kTuning.columns / (ScanTuning::kWarps * kChunk);

  /// For each 16 of the warp's columns.
  template <class T>
  struct PerPart {
    T of[kParts];
  };

  template <class Make>
  ATTNKIT_DEVICE static auto each_part(Make make) {
    PerPart<decltype(make(0))> all;
#pragma unroll
    for (int part = 0; part < kParts; ++part) all.of[part] = make(part);
    return all;
  }

  ATTNKIT_DEVICE void take_forwards(int number) {
    const Chunk& chunk = stage_.chunks[number];
    const int row = number * kChunk;
    const bool is_delta = plan_.rule.is_delta(), is_read = plan_.output == Output::kUsual;
    PerPart<Square> recalled{}, out{};
    if (is_delta && is_read) {
      read(row, Reading{recalled, stage_.k[0]}, Reading{out, stage_.q});
    } else if (is_delta) {
      read(row, Reading{recalled, stage_.k[0]});
    } else if (is_read) {
      read(row, Reading{out, stage_.q});
    }
    const auto written = each_part([&](int part) {
      Square z = get_values(row, part).values();
      if (is_delta) {  // Z = X (V - γ K S)
        z = solve<false>(chunk, z + recalled.of[part] * chunk.key_reads.columns());
      }
      Operand result = Operand::of(z);
      if (is_read) {  // O = γ Q S + P Z
        Square sum = unless_cleared(out.of[part], chunk.query_reads);
        add_product(sum, result, chunk.weights.right(0, Chunk::kP));
        result = Operand::of(sum);
      }
      put_values(result, row, part);
      return Operand::of(unless_cleared(z, chunk.writes));
    });
    decay(chunk);
    write(written, stage_.writers(), row);  // S = kept S + Kᵀ (β e Z)
  }

  /// The state is dS here, and the values are dO.
  ATTNKIT_DEVICE void take_backwards(int number) {
    const Chunk& chunk = stage_.chunks[number];
    const int row = number * kChunk;
    const bool is_delta = plan_.rule.is_delta();
    PerPart<Square> w{};
    if (is_delta || plan_.output != Output::kNone) read(row, Reading{w, stage_.writers()});
    const auto shares = each_part([&](int part) {
      const Operand d_out = get_values(row, part);
      Square& own = w.of[part];
      own = own * chunk.writes.columns();
      add_product(own, d_out,
                  chunk.weights.template right<true>(0, Chunk::kP));  // dU = e K dS + Pᵀ dO
      if (is_delta) own = solve<true>(chunk, own);                    // W = Xᵀ dU
      put_values(Operand::of(own * chunk.outs.columns()), row, part);
      return Operand::of(unless_cleared(d_out.values(), chunk.query_reads));
    });
    decay(chunk);
    write(shares, stage_.q, row);  // dS = kept dS + Qᵀ (γ dO) - Kᵀ (β γ W)
    if (!is_delta) return;
    write(each_part([&](int part) { return Operand::of(w.of[part] * chunk.key_reads.columns()); }),
          stage_.k[0], row);
  }

  struct Reading {
    PerPart<Square>& sums;
    const KeyTile& by;
  };

  /// Readings at once share the rounding of the state.
  template <class... Readings>
  ATTNKIT_DEVICE void read(int row, Readings... readings) {
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kChunk) {
      const auto state = each_part([&](int part) { return Operand::of(state_at(part, channel)); });
      const auto add = [&](const Reading& reading) {
        const Operand keys = reading.by.right(row, channel);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          add_product(reading.sums.of[part], state.of[part], keys);
        }
      };
      (add(readings), ...);
    }
  }

  ATTNKIT_DEVICE void write(const PerPart<Operand>& values, const KeyTile& by, int row) {
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kChunk) {
      const Operand keys = by.template right<true>(row, channel);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        add_product(state_at(part, channel), values.of[part], keys);
      }
    }
  }

  template <bool kTransposed>
  ATTNKIT_DEVICE static Square solve(const Chunk& chunk, const Square& given) {
    const Operand rounded = Operand::of(given);
    Square solved = product(rounded, chunk.weights.template right<kTransposed>(0, Chunk::kHighX));
    if constexpr (!Operand::kIsExact) {
      add_product(solved, rounded, chunk.weights.template right<kTransposed>(0, Chunk::kLowX));
    }
    return solved;
  }

  /// What is cleared is dropped, not multiplied by 0, so that an infinity does not outlast it.
  ATTNKIT_DEVICE static Square unless_cleared(const Square& terms, const TokenFactors& factors) {
    return zip(terms, factors.columns(),
               [](float term, float factor) { return factor == 0.0F ? 0.0F : term * factor; });
  }

  ATTNKIT_DEVICE void decay(const Chunk& chunk) {
    if (!Stage::kChannels && chunk.kept[0].clears()) [[unlikely]] {
      __syncwarp();  // makes this a branch
      state_ = {};
    }
    const auto* kept = chunk.kept + (Stage::kChannels ? thread_column() : 0);
    state_.for_each_part([&](Accumulator<kDim>& part, int) {
      part.for_each([&](float& value, int, int channel) {
        value = kept[Stage::kChannels ? channel : 0].times(value);
      });
    });
  }

  ATTNKIT_DEVICE Square& state_at(int part, int channel) {
    return state_.parts[part].template columns<kChunk>(channel);
  }

  /// Within the block's.
  ATTNKIT_DEVICE int column_of(int part) const { return (warp_ * kParts + part) * kChunk; }

  ATTNKIT_DEVICE Operand get_values(int row, int part) const {
    return stage_.v.template left<true>(row, column_of(part));
  }

  ATTNKIT_DEVICE void put_values(const Operand& values, int row, int part) const {
    __syncwarp();
    stage_.v.template put<true>(values, row, column_of(part));
  }

  /// Calls `visit(tile, its rows in memory)`.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_tile(Visit visit) const {
    visit(stage_.k[0], stage_.k_rows);
    if (plan_.reads_queries()) visit(stage_.q, stage_.q_rows);
    visit(stage_.v, stage_.v_rows);
  }

  /// Calls `visit(value, its place in memory)`.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_stored(linear::HeadState state, int columns, Visit visit) {
    if (state.data == nullptr) return;
    state_.for_each_part([&](Accumulator<kDim>& values, int part) {
      linear::for_each_stored(values, state, plan_.dim, columns,
                              first_column_ + column_of(part) + thread_row(), visit);
    });
  }

  ATTNKIT_DEVICE void load_state() {
    state_.for_each_part([&](Accumulator<kDim>& values, int part) {
      linear::set_to_transition(values, plan_, first_column_ + column_of(part) + thread_row());
    });
    for_each_stored(plan_.entering(stage_.piece), plan_.v_dim,
                    [](float& value, const float* at) { value = __ldg(at); });
  }

  ATTNKIT_DEVICE void save(linear::HeadState to, int columns) {
    for_each_stored(to, columns, [](float value, float* at) { __stwb(at, value); });
  }

  ATTNKIT_DEVICE void save_marks(int tokens) {
    for_each_mark(plan_, stage_.piece, tokens,
                  [&](linear::HeadState to) { save(to, plan_.v_dim); });
  }

  ATTNKIT_DEVICE void save_before(int first) {
    const linear::Piece& piece = stage_.piece;
    if (plan_.marks.count > 0) [[unlikely]] {
      save_marks(first);
    }
    const linear::Snapshots& snapshots = plan_.snapshots;
    const int index = snapshots.due(piece.sequence, {first, first + Stage::kTokens}, plan_.reverse);
    if (index < 0) return;
    if constexpr (kPrecision == Precision::kBFloat16) {
      state_.for_each_part([&](Accumulator<kDim>& values, int part) {
        const auto row_at = [&](int half) {
          const int own = first_column_ + column_of(part) + row_in_square(half);
          return own < plan_.v_dim ? snapshots.column<__nv_bfloat16>(index, piece.head, own)
                                   : nullptr;
        };
        store_rows(narrow<__nv_bfloat16>(values), row_at, plan_.dim);
      });
    } else {
      save({snapshots.column<float>(index, piece.head, 0), 1, plan_.dim}, plan_.v_dim);
    }
  }

  /// Each warp has the sum of its own chunks.
  ATTNKIT_DEVICE void sum_decays(double own) const {
    __shared__ BlockScan<double, kThreads> scan;
    const double total = scan.exclusive(lane_index() == 0 ? own : 0.0).total;
    if (threadIdx.x == 0) plan_.summary_decays[blockIdx.x / plan_.column_blocks] = total;
  }

  const linear::ScanPlan& plan_;
  Stage& stage_;
  int first_column_;
  const int warp_ = uniform(threadIdx.x / kWarpSize);
  Sums<kParts * kChunk, kDim> state_;
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocks)
    scan_kernel(const __grid_constant__ ScanParams params) {
  auto& stage = shared_memory<typename Kernel::Stage>();
  const linear::Piece piece = params.plan.piece_of(blockIdx.x);
  const int first_column = blockIdx.x % params.plan.column_blocks * Kernel::kColumns;
  if (first_column >= params.plan.columns(piece)) return;
  if (threadIdx.x == 0) {
    const auto rows = [&](const TokenArray& array, int head, int column) {
      return TokenRows::of(array, piece.sequence, piece.tokens, head, column);
    };
    const int key_head = piece.head / params.plan.rule.group;
    stage.piece = piece;
    stage.q_rows = rows(params.q, key_head, 0), stage.k_rows = rows(params.k, key_head, 0);
    stage.v_rows = rows(params.v, piece.head, first_column);
    stage.out_rows = rows(params.out, piece.head, first_column);
    stage.gates = HeadGates::of(params.plan.rule, piece, piece.head);
  }
  __syncthreads();
  Kernel(params.plan, stage, first_column).run();
}

}  // namespace attnkit::gpu::portable
