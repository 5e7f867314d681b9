// The gradients of a span under one gate for each head. A warpgroup has the dq and dk of 64 tokens,
// summed over a group's value heads, and makes each block of M that it needs in its registers.
#pragma once

#include "cuda/sm90/linear/span_kernel.cuh"

namespace attnkit::gpu::sm90 {

/// What the workers leave of a head's d_log_gate.
struct GateSums {
  Factors<> changes[kSpanWorkers];  ///< by how much the next token's exceeds this one's
  float first[kSpanWorkerWarps];    ///< these add up to the first token's
  Ring<1> ring;

  ATTNKIT_DEVICE void init() { ring.init(kSpanWorkerWarps, 1); }
};

template <class Block, bool kDelta>
class HeadGradients {
 public:
  ATTNKIT_DEVICE HeadGradients(const Block& block, Seat seat)
      : block_(block),
        shared_(block.shared),
        seat_(seat),
        keys_(shared_.keys),
        filled_(shared_.slab_ring),
        emptied_(shared_.slab_ring) {}

  ATTNKIT_DEVICE void run() {
    RingReader factors(shared_.factors);
    RingWriter gate_sums(shared_.own.ring);
    const int own = seat_.group;
    while (block_.await_span(factors)) {
      dq_ = dk_ = {};
      q_dot_dq_ = k_dot_dk_ = own_pairs_ = {};
#pragma unroll 1
      for (int heads = block_.plan.summed_heads; heads > 0; --heads) {
        change_ = w_dot_z_ = {}, first_ = 0.0F;
        factors.acquire();
#pragma unroll 1
        for (int column = 0; column < block_.plan.v_dim; column += kSlabs * kSlabColumns)
          take(column);
        if (kDelta) block_.write_d_beta(sum_along_rows(w_dot_z_), own, seat_);
        factors.release();
        change_ = sum_along_rows(change_);
        first_ = sum_over<kWarpSize>(first_);
        gate_sums.acquire();
        shared_.own.changes[own].set_rows(seat_, change_);
        if (lane_index() == 0) shared_.own.first[own * kWarpsPerGroup + seat_.warp] = first_;
        gate_sums.publish();
      }
      const PerRow own_pairs = sum_along_rows(own_pairs_);
      KeyTile &q = shared_.q[own], &k = shared_.k[own];
      keys_.acquire();
      const auto finished = [&](Accumulator<Block::kDim>& gradient, KeyTile& input,
                                KeyTile& other) {
        Block::add_rows(gradient, own_pairs, other, seat_);
        return block_.back_through_norm(gradient, input, seat_);
      };
      const auto dq = finished(dq_.in_plain_numbers(), q, k),
                 dk = finished(dk_.in_plain_numbers(), k, q);
      Block::sync_workers();
      q.store(seat_.first_row(), dq), k.store(seat_.first_row(), dk);
      fence_proxy_async();
      keys_.release();
    }
  }

  /// Adds up d_log_gate along each span.
  ATTNKIT_DEVICE static void assist(const Block& block) {
    constexpr int kTurns = Block::kChunks * kChunkTokens / kWarpSize;
    GateSums& sums = block.shared.own;
    RingReader heads(sums.ring);
    block.for_each_span([&](const Piece& span) {
      block.for_each_head(span, [&](int head) {
        const UpdateRule& rule = block.plan.rule;
        const linear::Line gates = rule.log_gate.along_tokens(span.sequence, head);
        const float slope = rule.slope(head);
        int token = span.tokens.begin + lane_index();
        Fetched gate = gates.fetch(token);
        heads.acquire();
        float gradient = sum_over<kSpanWorkerWarps>(sums.first[lane_index() % kSpanWorkerWarps]);
#pragma unroll 1
        for (int turn = 0; turn < kTurns; ++turn, token += kWarpSize) {
          const float log_decay = UpdateRule::bounded(rule.log_gate.value(gate) - slope);
          gate = gates.fetch(token + kWarpSize);
          const float next =
              gradient +
              sum_through_lane(sums.changes[turn / 2].of[turn % 2 * kWarpSize + lane_index()]);
          const float previous = __shfl_up_sync(kAllLanes, next, 1);
          block.plan.write_gate_gradient(lane_index() == 0 ? gradient : previous, log_decay,
                                         span.sequence, token, head);
          gradient = __shfl_sync(kAllLanes, next, kWarpSize - 1);
        }
        heads.release();
      });
    });
  }

 private:
  using Element = typename Block::Element;
  using KeyTile = typename Block::KeyTile;
  using Sum = linear::Sum<Block::kDim>;

  /// Weighing a pair costs more than finding it, so pairs are summed over this many slabs first.
  /// In fp16 each has units of its own.
  static constexpr int kSlabs = kNeedsUnits<Element> ? 1 : 2;

  ATTNKIT_DEVICE const ChunkTile<Element>& values(Role role, int slab, int chunk) const {
    return shared_.slabs[stage(slab)].values[role][chunk];
  }

  ATTNKIT_DEVICE const Factors<>& factors(Role role, int chunk) const {
    return shared_.of_roles[role][chunk];
  }

  ATTNKIT_DEVICE const auto& units() const { return shared_.units[stage(0)]; }

  ATTNKIT_DEVICE float unit(Role role, int chunk) const {
    if (role == kQuery) return 1.0F;
    return Block::unit((role == kEraser ? units().dv : units().residuals)[chunk]);
  }

  /// Counted from the first that is not yet released.
  ATTNKIT_DEVICE int stage(int slab) const { return (emptied_.stage() + slab) % Block::kStages; }

  ATTNKIT_DEVICE void take(int column) {
    const int own = seat_.group;
    // Were this a constant in fp16, ptxas would move the sums between registers, and spill.
    slabs_ = uniform(column + kSlabColumns < block_.plan.v_dim ? kSlabs : 1);
#pragma unroll 1
    for (int slab = 0; slab < slabs_; ++slab) {
      const auto& tiles = shared_.slabs[filled_.acquire()];
      filled_.advance();
      if (kDelta) block_.complete_dv(tiles, units(), own, seat_, column + slab * kSlabColumns);
      start_state_terms<kQuery>(dq_, slab, tiles.state, units().state);
      if (kDelta) start_state_terms<kEraser>(dk_, slab, tiles.state, units().state);
      wgmma_wait<0>(dq_.values, dk_.values);
    }
    keys_.acquire();
#pragma unroll 1
    for (int chunk = 0; chunk <= own; ++chunk) {
      own_pairs_ = own_pairs_ + add_pairs<true>(dq_, kQuery, kWriter, chunk) *
                                    shared_.of_roles[kQuery][own].of_rows(seat_) *
                                    shared_.of_roles[kWriter][own].of_rows(seat_);
      if (kDelta) w_dot_z_ = w_dot_z_ + add_pairs<true>(dk_, kEraser, kWriter, chunk);
    }
    PerRow change = -1.0F * growth(dq_, shared_.q[own], q_dot_dq_);
    if (kDelta) change = change - growth(dk_, shared_.k[own], k_dot_dk_);

#pragma unroll 1
    for (int chunk = own; chunk < Block::kChunks; ++chunk) {
#pragma unroll 1
      for (int reader = kQuery; reader <= (kDelta ? kEraser : kQuery); ++reader) {
        add_pairs<false>(dk_, kWriter, static_cast<Role>(reader), chunk);
      }
    }
    // Over the whole span the pairs cancel, which leaves what was read of the first state.
    change = change + growth(dk_, shared_.k[own], k_dot_dk_);
    first_ -= change.of[0] + change.of[1];

#pragma unroll 1
    for (int slab = 0; slab < slabs_; ++slab) {
      const auto& tiles = shared_.slabs[stage(0)];
      start_state_terms<kWriter>(dk_, 0, tiles.d_state, units().d_state);
      wgmma_wait<0>(dk_.values);
      if (const int first = own * kRowsPerGroup + seat_.first_row(); first < Block::kDim) {
        const PerRow overlap = Block::state_overlap(tiles, units(), first);
        if (thread_column() == 0)
          first_ += fast_exp2(last_level()) * (overlap.of[0] + overlap.of[1]);
      }
      emptied_.release();
    }
    change_ = change_ + change + growth(dk_, shared_.k[own], k_dot_dk_);
  }

  ATTNKIT_DEVICE float last_level() const {
    return shared_.level[Block::kChunks - 1].of[kChunkTokens - 1];
  }

  /// By how much the dot products of `sum` and `rows` have grown since they were last `seen`.
  ATTNKIT_DEVICE PerRow growth(Sum& sum, const KeyTile& rows, PerRow& seen) const {
    const PerRow before = seen;
    seen = sum.units.sizes() * Block::dot(sum.values, rows, seat_);
    return seen - before;
  }

  /// What the tokens read of the first state, or write to the last.
  template <Role kRole>
  ATTNKIT_DEVICE void start_state_terms(Sum& sum, int slab, const KeyTile& state,
                                        const float& state_unit) {
    const int own = seat_.group;
    PerRow decays = shared_.level[own].of_rows(seat_);
    for (float& level : decays.of)
      level = fast_exp2(kRole == kWriter ? last_level() - level : level);
    auto rows = widen(values(kRole, slab, own).load_rows(seat_.first_row()));
    rows *=
        Block::unit(state_unit) * unit(kRole, own) * factors(kRole, own).of_rows(seat_) * decays;
    auto fitted = fit<Element>(rows);
    sum.adopt(fitted.units);
    wgmma_add(sum.values, fitted.operand, state.columns());
    if (kNeedsUnits<Element>) wgmma_wait<0>(sum.values);  // the next `fit` needs the registers
  }

  /// Adds the pairs of the warpgroup's tokens, in the role `mine`, with those of `chunk`. Returns
  /// the plain products of tokens with themselves.
  template <bool kReads>
  ATTNKIT_DEVICE PerRow add_pairs(Sum& sum, Role mine, Role theirs, int chunk) {
    const int own = seat_.group, shift = (own - chunk) * kChunkTokens;
    Accumulator<kChunkTokens> pairs;
    const auto rows = [&](Role role, int slab, int of) { return values(role, slab, of).rows(); };
    if (kSlabs > 1 && slabs_ > 1) {
      wgmma(pairs, rows(mine, 0, own), rows(theirs, 0, chunk));
      wgmma_add(pairs, rows(mine, 1, own), rows(theirs, 1, chunk));
      wgmma_wait<0>(pairs);
    } else {
      wgmma(pairs, rows(mine, 0, own), rows(theirs, 0, chunk));
      wgmma_wait<0>(pairs);
    }
    const float units = unit(mine, own) * unit(theirs, chunk);
    const PerRow with_itself = units * Block::diagonal_of(pairs, seat_, shift);
    const PerRow level = shared_.level[own].of_rows(seat_),
                 of_rows = units * factors(mine, own).of_rows(seat_);
    const int diagonal = shift + seat_.row(0) - thread_column();
    const Factors<>& of_columns = factors(theirs, chunk);
    pairs.for_each([&](float& value, int half, int column) {
      const float rise = level.of[half] - shared_.level[chunk].of_column(column);
      const float factor = of_rows.of[half] * of_columns.of_column(column);
      const bool exists = kReads ? column - 8 * half < diagonal : column - 8 * half > diagonal;
      value = exists ? value * (factor * fast_exp2(kReads ? rise : -rise)) : 0.0F;
    });
    auto fitted = fit<Element>(pairs);
    sum.adopt(fitted.units);
    wgmma_add(sum.values, fitted.operand,
              (theirs == kQuery ? shared_.q : shared_.k)[chunk].columns());
    wgmma_wait<0>(sum.values);
    return with_itself;
  }

  const Block& block_;
  typename Block::Shared& shared_;
  Seat seat_;
  RingReader<1> keys_;
  RingReader<Block::kStages> filled_, emptied_;
  int slabs_;
  Sum dq_, dk_;
  // A thread's parts of sums along its rows.
  PerRow q_dot_dq_, k_dot_dk_, own_pairs_, w_dot_z_, change_;
  float first_;
};

template <DType kDType, int kDim>
void launch_head_gradients(const SpanParams& params, Queue& queue) {
  launch_spans<SpanBlock<ElementOf<kDType>, kDim, false, GateSums>, HeadGradients>(params, queue);
}

}  // namespace attnkit::gpu::sm90
