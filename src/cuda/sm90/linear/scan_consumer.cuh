// A consumer of a scan keeps 64 columns of the state in its registers for the whole piece. All of
// its tiles are transposed, with value columns as rows, so that each is the left side of the next
// product and none passes through shared memory.
#pragma once

#include <cuda/annotated_ptr>
#include <cuda/discard_memory>

#include "cuda/linear/held_state.cuh"
#include "cuda/linear/marks.cuh"
#include "cuda/schedule/relay.cuh"
#include "cuda/sm90/linear/scan_block.cuh"

namespace attnkit::gpu::sm90 {

template <class Block>
class ScanConsumer {
 public:
  ATTNKIT_DEVICE ScanConsumer(const Block& block, Seat seat)
      : block_(block),
        plan_(block.plan),
        shared_(block.shared),
        seat_(seat),
        inverses_(shared_.inverses) {}

  ATTNKIT_DEVICE void run() {
    const Piece& piece = block_.piece;
    shared_.leg.takes_baton ? take_baton() : load(plan_.entering(piece));
    RingReader keys(shared_.keys), values(shared_.values);
    RingReader weights(shared_.weights);
#pragma unroll 1
    for (; rank_ < block_.chunks; ++rank_) {
      if (plan_.marks.count > 0) [[unlikely]] {
        save_marks(block_.first_token(rank_));
      }
      save_snapshot();
      stage_ = values.acquire();
      weight_stage_ = weights.acquire();
      decay_if_centred(plan_.reverse);
      plan_.reverse ? take_backwards() : take_forwards();
      decay_if_centred(!plan_.reverse);
      fence_proxy_async();
      keys.release(), values.release(), weights.release();
    }
    if (piece.comes_last(false)) save_marks(piece.tokens.end);
    shared_.leg.passes_baton ? pass_baton() : save(plan_.leaving(piece), shared_.columns);
  }

 private:
  using Element = typename Block::Element;
  using Output = linear::Output;
  using Tokens = Accumulator<kChunkTokens>;
  using Terms = linear::Fitted<Element, kChunkTokens>;
  static constexpr int kDim = Block::kDim;
  static constexpr bool kOverlaps = Block::kOverlaps;

  /// Registers are few, so Z waits in the place of V. Without `kOverlaps`, the state is also
  /// rounded twice.
  ATTNKIT_DEVICE void take_forwards() {
    const bool is_delta = plan_.rule.is_delta();
    RoundedState before;
    linear::RowUnits z_units;
    Tokens z;
    if (kOverlaps) before = rounded_state();
    if (is_delta) {
      Tokens recalled = read(kOverlaps ? before : rounded_state(), shared_.k[stage_]);
      z = load_values();
      z.for_each([&](float& value, int half, int token) {  // R = V - γ K S
        value = fmaf(recalled.at(half, token), factors().key_reads.of_column(token), value);
      });
      z = solve<false>(z);  // Z = X R
      if (kNeedsUnits<Element> && plan_.output == Output::kResiduals) {
        emit_for_gradients(z);
      } else {
        const auto fitted = fit<Element>(z);
        values().store_columns(seat_.first_row(), fitted.operand);
        z_units = fitted.units;
      }
    } else {
      z = load_values();
    }
    Terms written = shares_of<true>(z, factors().writes);
    const auto start_write = [&] {  // S = kept S + Kᵀ (β e Z)
      decay(written.units);
      wgmma_add(state_.values, written.operand, shared_.writer(stage_).columns());
    };
    if (!kOverlaps) {
      __syncwarp();  // keeps ptxas from interleaving the two roundings, which would spill
      before = rounded_state();
    }
    if (!kOverlaps || plan_.output != Output::kUsual) start_write(), wgmma_wait<0>(state_.values);
    if (plan_.output != Output::kUsual) return;

    Tokens out;
    wgmma(out, before.operand, shared_.q[stage_].rows());  // O = γ Q S
    if (kOverlaps) start_write();
    wgmma_wait<int{kOverlaps}>(out);
    out *= before.sizes * z_units.inverses();
    out = factors().query_reads.times_columns(out);
    if (kNeedsUnits<Element>) out = shared_.p_inverse_units[weight_stage_].times_columns(out);
    auto residuals = values().load_columns(seat_.first_row());
    wgmma_add(out, residuals, shared_.p[weight_stage_].rows());  // O += P Z
    wgmma_wait<0>(out, state_.values);
    out *= z_units.sizes();
    emit(kNeedsUnits<Element> ? shared_.p_units[weight_stage_].times_columns(out) : out);
  }

  /// The state is dS here, and the values are dO.
  ATTNKIT_DEVICE void take_backwards() {
    const bool is_delta = plan_.rule.is_delta();
    Tokens w{};
    if (is_delta || plan_.output != Output::kNone) {
      w = factors().writes.times_columns(read(rounded_state(), shared_.writer(stage_)));
      Terms d_out{values().load_columns(seat_.first_row())};
      if constexpr (kNeedsUnits<Element>) {
        d_out = fit<Element>(shared_.p_units[weight_stage_].times_columns(widen(d_out.operand)));
      }
      w *= d_out.units.inverses();
      wgmma_add(w, d_out.operand, shared_.p[weight_stage_].columns());  // dU = e K dS + Pᵀ dO
      wgmma_wait<0>(w);
      w *= d_out.units.sizes();
    }
    Terms shares = shares_of<true>(load_values(), factors().query_reads);
    decay(shares.units);
    const auto start_write = [&](const typename Block::KeyTile& keys) {
      wgmma_add(state_.values, shares.operand, keys.columns());
      if (!kOverlaps) wgmma_wait<0>(state_.values);
    };
    if (is_delta) {
      start_write(shared_.q[stage_]);  // dS = kept dS + Qᵀ (γ dO)
      w = solve<true>(w);              // W = Xᵀ dU
      pin(state_.values);
      shares = shares_of<false>(w, factors().key_reads);
      state_.adopt(shares.units);
      start_write(shared_.k[stage_]);  // dS -= Kᵀ (β γ W)
      emit_for_gradients(factors().outs.times_columns(w));
      wgmma_wait<0>(state_.values);
    } else {
      emit(w);
      start_write(shared_.q[stage_]);
      wgmma_wait<0>(state_.values);
    }
  }

  ATTNKIT_DEVICE const TokenFactors& factors() const { return shared_.factors[stage_]; }
  ATTNKIT_DEVICE auto& values() const { return shared_.v[stage_][seat_.group]; }

  ATTNKIT_DEVICE Tokens load_values() const {
    return widen(values().load_columns(seat_.first_row()));
  }

  ATTNKIT_DEVICE void emit(const Tokens& out) const {
    values().store_columns(seat_.first_row(), narrow<Element>(out));
  }

  ATTNKIT_DEVICE void emit_for_gradients(Tokens out) const {
    if (kNeedsUnits<Element> && plan_.units.data != nullptr) {
      divide_by_unit(out, &linear::StoredUnits::OfChunk::output);
    }
    emit(out);
  }

  template <int kColumns>
  ATTNKIT_DEVICE void divide_by_unit(Accumulator<kColumns>& tile,
                                     float linear::StoredUnits::OfChunk::*kind) const {
    const float unit = shared_.common_units[seat_.group].template divide<Element>(tile, seat_);
    if (seat_.thread() != 0) return;
    const Piece& piece = block_.piece;
    plan_.units.at(piece.sequence, block_.first_token(rank_), piece.head, column(0)).*kind = unit;
  }

  struct RoundedState {
    RegisterOperand<Element, kDim> operand;
    PerRow sizes;
  };

  ATTNKIT_DEVICE RoundedState rounded_state() {
    pin(state_.values);  // or the compiler would keep the last copy
    state_.template refit<Element>();
    return {narrow<Element>(state_.values), state_.units.sizes()};
  }

  ATTNKIT_DEVICE static Tokens read(RoundedState state, const typename Block::KeyTile& by) {
    Tokens result;
    wgmma(result, state.operand, by.rows());
    wgmma_wait<0>(result);
    result *= state.sizes;
    return result;
  }

  template <bool kTransposed>
  ATTNKIT_DEVICE Tokens solve(const Tokens& given) {
    auto fitted = fit<Element>(given);
    const auto& x = shared_.x[inverses_.acquire()];
    inverses_.advance();
    Tokens solved;
    wgmma(solved, fitted.operand, either<kTransposed>(x.high.columns(), x.high.rows()));
    wgmma_add(solved, fitted.operand, either<kTransposed>(x.low.columns(), x.low.rows()));
    wgmma_wait<0>(solved);
    solved *= fitted.units.sizes();
    return solved;
  }

  /// What is cleared is dropped, not multiplied by 0, so that an infinity does not outlast it.
  /// Under the delta rule it would all the same, by way of Z.
  ATTNKIT_DEVICE bool clears() const {
    return !Block::kChannels && !plan_.rule.is_delta() &&
           __any_sync(kAllLanes, factors().kept == 0.0F);
  }

  template <bool kDrops>
  ATTNKIT_DEVICE Terms shares_of(const Tokens& values, const Factors<>& shares) const {
    Tokens terms = shares.times_columns(values);
    if (kDrops && clears()) [[unlikely]] {
      __syncwarp();  // makes this a branch
      terms.for_each([&](float& term, int, int token) {
        if (shares.of_column(token) == 0.0F) term = 0.0F;
      });
    }
    return fit<Element>(terms);
  }

  ATTNKIT_DEVICE bool is_centred() const {
    return !kNeedsUnits<Element> && __any_sync(kAllLanes, shared_.decays[stage_].is_centred);
  }

  ATTNKIT_DEVICE void decay_if_centred(bool is_second) {
    if constexpr (Block::kChannels) {
      const auto& decays = shared_.decays[stage_];
      if (!is_centred()) return;
      state_.values = (is_second ? decays.second : decays.first).times_columns(state_.values);
    }
  }

  /// Readies the state for terms in these `units`.
  ATTNKIT_DEVICE void decay(linear::RowUnits units) {
    if constexpr (Block::kChannels) {
      if (!is_centred()) state_.values = shared_.decays[stage_].first.times_columns(state_.values);
    }
    if (clears()) [[unlikely]] {
      __syncwarp();
      state_.values = {};
    }
    state_.adopt(units, Block::kChannels ? 1.0F : factors().kept);
  }

  ATTNKIT_DEVICE int column(int half) const {
    return block_.first_column + seat_.group * kRowsPerGroup + seat_.row(half);
  }

  /// Calls `visit(value, its place in memory)`.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_stored(linear::HeadState state, int columns, Visit visit) {
    if (state.data == nullptr) return;
    linear::for_each_stored(state_.in_plain_numbers(), state, plan_.dim, columns, column(0), visit);
  }

  ATTNKIT_DEVICE void load(linear::HeadState from) {
    linear::set_to_transition(state_.values, plan_, column(0));
    for_each_stored(from, plan_.v_dim, [](float& value, const float* at) { value = __ldg(at); });
  }

  ATTNKIT_DEVICE void save(linear::HeadState to, int columns) {
    for_each_stored(to, columns, [](float value, float* at) { __stwb(at, value); });
  }

  ATTNKIT_DEVICE RegisterImage<kDim>* baton() const {
    return reinterpret_cast<RegisterImage<kDim>*>(block_.params.relay.baton_of(shared_.leg)) +
           unhoisted_thread() / kWarpSize;
  }

  /// Scans are bound by memory, so a baton stays in L2 and is never written back.
  ATTNKIT_DEVICE void pass_baton() {
    cuda::associate_access_property(baton(), cuda::access_property::persisting{})
        ->write(state_.in_plain_numbers());
    RelayFlags(block_.params.relay).pass_baton(shared_.leg);
  }

  ATTNKIT_DEVICE void take_baton() {
    constexpr int kLaneBytes = sizeof(RegisterImage<kDim>) / kWarpSize;
    state_.values = baton()->template read</*kStreams=*/true>();
    pin(state_.values);
    __syncwarp();
    cuda::discard_memory(reinterpret_cast<char*>(baton()) + lane_index() * kLaneBytes, kLaneBytes);
  }

  ATTNKIT_DEVICE void save_marks(int tokens) {
    for_each_mark(plan_, block_.piece, tokens,
                  [&](linear::HeadState to) { save(to, plan_.v_dim); });
  }

  ATTNKIT_DEVICE void save_snapshot() {
    const linear::Snapshots& snapshots = plan_.snapshots;
    if (snapshots.data == nullptr) return;
    const int first = block_.first_token(rank_);
    const int index =
        uniform(snapshots.due(block_.piece.sequence, {first, first + kChunkTokens}, plan_.reverse));
    if (index < 0) return;
    Accumulator<kDim> values = state_.in_plain_numbers();
    if (kNeedsUnits<Element>) divide_by_unit(values, &linear::StoredUnits::OfChunk::snapshot);
    const auto row_at = [&](int half) {
      const int own = column(half);
      return own < plan_.v_dim ? snapshots.column<Element>(index, block_.piece.head, own) : nullptr;
    };
    store_rows(narrow<Element>(values), row_at, plan_.dim);
  }

  const Block& block_;
  const linear::ScanPlan& plan_;
  typename Block::Shared& shared_;
  Seat seat_;
  RingReader<Block::kWeightStages> inverses_;
  linear::Sum<kDim> state_;
  int rank_ = 0, stage_ = 0, weight_stage_ = 0;
};

}  // namespace attnkit::gpu::sm90
