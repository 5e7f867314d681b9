// The gradients of a chunk under a gate for each channel. Decays then belong to q and k, and not to
// M. A warpgroup has 64 channels of all tokens, transposed: its decayed q and k are the left sides
// of products with M, which lies in shared memory and can be read either way round.
#pragma once

#include "cuda/sm90/linear/levels.cuh"
#include "cuda/sm90/linear/span_kernel.cuh"

namespace attnkit::gpu::sm90 {

inline constexpr int kSpanChannels = kSpanWorkers * kRowsPerGroup;

template <class Element>
struct ChannelSums {
  /// M and M' side by side, and those of their pairs that a pass takes. In the end, dq and dk.
  ChunkTile<Element, kSpanChannels> pairs, of_pass;
  /// In the end, by how much the next token's d_log_gate exceeds this one's.
  ChannelLevels<Element, kSpanChannels, 4> levels;
  Factors<> own_pairs;
  Factors<> first[kSpanWorkers];  ///< the first token's d_log_gate
  float pair_units[kSpanWorkers];
  CommonUnit common_units[kSpanWorkers];

  ATTNKIT_DEVICE void init() {}
};

template <class Block, bool kDelta>
class ChannelGradients {
 public:
  ATTNKIT_DEVICE ChannelGradients(const Block& block, Seat seat)
      : block_(block), shared_(block.shared), own_(block.shared.own), seat_(seat) {}

  ATTNKIT_DEVICE void run() {
    RingReader keys(shared_.keys), factors(shared_.factors);
    RingReader slabs(shared_.slab_ring);
    while (block_.await_span(factors)) {
      const Piece& span = shared_.span;
      const PerRow overlap = take_slabs(slabs);
      keys.acquire();
      std::uint64_t clears = 0;
      if (seat_.group == 0) {
        clears = own_.levels.sum(block_.plan.rule, span.head, span.tokens.size(), seat_).clears;
      }
      Block::sync_workers();
      decay_state_terms(overlap);
      factors.release();
      if (LevelPass pass = own_.levels.inner_pass();
          !kNeedsUnits<Element> && pass.block == kChunkTokens) {
        take({kChunkTokens}, own_.pairs);
      } else {
        if (pass.block == 1) pass = pass.next();  // it has no pairs
#pragma unroll 1
        for (; pass.exists(); pass = pass.next()) take(pass, pairs_of(pass));
      }

      own_.pairs.store_columns(first_channel(), narrow<Element>(dq_));
      own_.of_pass.store_columns(first_channel(), narrow<Element>(dk_));
      change_.for_each([&](float change, int half, int token) { level(half, token) = change; });
      Block::sync_workers();
      const bool has_q = seat_.group == 0;
      auto& input = (has_q ? shared_.q : shared_.k)[0];
      auto gradient = widen((has_q ? own_.pairs : own_.of_pass).load_rows(seat_.first_row()));
      const auto finished = block_.back_through_norm(gradient, input, seat_);
      Block::sync_workers();
      input.store(seat_.first_row(), finished);
      if (has_q && block_.plan.d_log_gate.exist()) sum_gate_gradients(clears);
      fence_proxy_async();
      keys.release();
    }
  }

  ATTNKIT_DEVICE static void assist(const Block&) {}

 private:
  using Element = typename Block::Element;
  using Tile = Accumulator<kChunkTokens>;
  using Operand = RegisterOperand<Element, kChunkTokens>;
  using Pairs = ChunkTile<Element, kSpanChannels>;
  using Levels = decltype(ChannelSums<Element>::levels);

  ATTNKIT_DEVICE int first_channel() const {
    return seat_.group * kRowsPerGroup + seat_.first_row();
  }

  ATTNKIT_DEVICE float& level_at(int half, int token) const {
    return own_.levels.at(token, channel_ + 8 * half);
  }

  /// For the places that `Accumulator::for_each` names.
  ATTNKIT_DEVICE float& level(int half, int column) const {
    return level_at(half, thread_column() + column);
  }

  /// Starts `sum += unit * a * b`.
  template <class A, class B>
  ATTNKIT_DEVICE static void add_product(Tile& sum, A a, B b, float unit) {
    if constexpr (kNeedsUnits<Element>) {
      Tile terms;
      wgmma(terms, a, b);
      wgmma_wait<0>(terms);
      sum.for_each([&](float& value, int half, int at) { value += unit * terms.at(half, at); });
      pin(sum);
    } else {
      wgmma_add(sum, a, b);
    }
  }

  /// Sums over the value columns. The first warpgroup makes M, and the second M'. Returns S · dS.
  template <class Slabs>
  ATTNKIT_DEVICE PerRow take_slabs(Slabs& slabs) {
    const bool erases = kDelta && seat_.group == 1;
    Tile pairs{}, &erased = change_;
    dq_ = dk_ = erased = {};
    PerRow overlap{};
#pragma unroll 1
    for (int column = 0; column < block_.plan.v_dim; column += kSlabColumns) {
      const int stage = slabs.acquire(), first = seat_.group * kRowsPerGroup;
      const auto& slab = shared_.slabs[stage];
      const auto& units = shared_.units[stage];
      const auto state = slab.state.template columns<kRowsPerGroup>(first),
                 d_state = slab.d_state.template columns<kRowsPerGroup>(first);
      const auto residuals = slab.values[kWriter][0].rows();
      add_product(pairs, slab.values[erases ? kEraser : kQuery][0].rows(), residuals,
                  units.residuals[0] * (erases ? units.dv[0] : 1.0F));
      add_product(dq_, state, slab.values[kQuery][0].rows(), units.state);
      if (kDelta)
        add_product(erased, state, slab.values[kEraser][0].rows(), units.state * units.dv[0]);
      add_product(dk_, d_state, residuals, units.d_state * units.residuals[0]);
      wgmma_wait<0>(pairs, dq_, erased, dk_);
      overlap = overlap + Block::state_overlap(slab, units, first_channel());
      if (erases) block_.complete_dv(slab, units, 0, seat_, column);
      slabs.release();
    }
    const PerRow with_itself = sum_along_rows(Block::diagonal_of(pairs, seat_));
    if (erases) block_.write_d_beta(with_itself, 0, seat_);

    const PerRow of_rows = shared_.of_roles[erases ? kEraser : kQuery][0].of_rows(seat_);
    if (seat_.group == 0) {
      own_.own_pairs.set_rows(seat_,
                              with_itself * of_rows * shared_.of_roles[kWriter][0].of_rows(seat_));
    }
    pairs = shared_.of_roles[kWriter][0].times_columns(pairs);
    const int diagonal = seat_.row(0) - thread_column();
    pairs.for_each([&](float& value, int half, int column) {
      value = column - 8 * half < diagonal ? value * of_rows.of[half] : 0.0F;
    });
    const float unit = own_.common_units[seat_.group].template divide<Element>(pairs, seat_);
    if (seat_.thread() == 0) own_.pair_units[seat_.group] = unit;
    own_.pairs.store(seat_.first_row(), narrow<Element>(pairs), seat_.group * kChunkTokens);
    fence_proxy_async();
    return overlap;
  }

  /// Calls `visit(first token)` for blocks of 16. Whole tiles at a time would spill.
  template <class Visit>
  ATTNKIT_DEVICE static void for_each_block(Visit visit) {
#pragma unroll
    for (int first = 0; first < kChunkTokens; first += 16) visit(first);
  }

  ATTNKIT_DEVICE Accumulator<16> load_block(const typename Block::KeyTile& tile, int first) const {
    return widen(tile.template load_columns<16>(first_channel(), first));
  }

  /// Also adds each token's pair with itself, which must not reach `change_`.
  ATTNKIT_DEVICE void decay_state_terms(PerRow overlap) {
    const PerRow last{level_at(0, kChunkTokens - 1), level_at(1, kChunkTokens - 1)};
    PerRow all_reads{};
    for_each_block([&](int first) {
      Accumulator<16> q = load_block(shared_.q[0], first);
      load_block(shared_.k[0], first).for_each([&](float k, int half, int column) {
        const int token = first + column;
        float &dq = dq_.at(half, token), &dk = dk_.at(half, token),
              &change = change_.at(half, token);
        const float from_start = fast_exp2(level(half, token));
        const float erased =
            kDelta ? change * from_start * shared_.of_roles[kEraser][0].of_column(token) : 0.0F;
        dq *= from_start * shared_.of_roles[kQuery][0].of_column(token);
        dk *= fast_exp2(last.of[half] - level(half, token)) *
              shared_.of_roles[kWriter][0].of_column(token);
        const float reads = q.at(half, column) * dq + k * erased;
        all_reads.of[half] += reads;
        change = k * dk - reads;
        const float own_pair = own_.own_pairs.of_column(token);
        dq += own_pair * k;
        dk += own_pair * q.at(half, column) + erased;
      });
      pin(dq_.columns<16>(first)), pin(dk_.columns<16>(first)), pin(change_.columns<16>(first));
    });
    const PerRow kept{fast_exp2(last.of[0]), fast_exp2(last.of[1])};
    own_.first[seat_.group].set_rows(seat_, sum_along_rows(all_reads) + kept * overlap);
  }

  /// Those of M and M' that the pass takes.
  ATTNKIT_DEVICE const Pairs& pairs_of(LevelPass pass) {
    const int first_pair = seat_.group * kChunkTokens, first_token = unhoisted_column();
    Tile pairs = widen(own_.pairs.template load_rows<kChunkTokens>(seat_.first_row(), first_pair));
    const int row = seat_.row(0);
    pairs.for_each([&](float& value, int half, int column) {
      if (!pass.share_a_block(row + 8 * half, first_token + column)) value = 0.0F;
    });
    own_.of_pass.store(seat_.first_row(), narrow<Element>(pairs), first_pair);
    fence_proxy_async();
    Block::sync_workers();
    return own_.of_pass;
  }

  /// Each use takes its exponentials anew, as there are no registers to keep them in.
  ATTNKIT_DEVICE auto factors_of(LevelPass pass) const {
    const int own = unhoisted_column();
    const float *levels = &level_at(0, own), *references = &level_at(0, pass.reference(own));
    return [=](bool reads, int half, int column) {
      const float height = levels[column * Levels::kStride + 8 * half] -
                           references[(column & -pass.block) * Levels::kStride + 8 * half];
      return reads ? pass.of_reader(own | column, height) : pass.of_writer(own | column, height);
    };
  }

  ATTNKIT_DEVICE void take(LevelPass pass, const Pairs& pairs) {
    Operand queries, erasers, writers;
    const auto factor = factors_of(pass);
    for_each_block([&](int first) {
      const auto decayed = [&](Accumulator<16> block, bool reads) {
        block.for_each(
            [&](float& value, int half, int at) { value *= factor(reads, half, first + at); });
        return narrow<Element>(block);
      };
      const Accumulator<16> q = load_block(shared_.q[0], first),
                            k = load_block(shared_.k[0], first);
      queries.template columns<16>(first) = decayed(q, true);
      erasers.template columns<16>(first) = decayed(k, true);
      writers.template columns<16>(first) = decayed(k, false);
    });

    Tile terms;
    wgmma(terms, queries, pairs.template columns<kChunkTokens>(0));
    if constexpr (kDelta && kNeedsUnits<Element>) {
      wgmma_wait<0>(terms);
      const float ratio = own_.pair_units[0] * linear::Unit{own_.pair_units[1]}.inverse();
      terms *= PerRow{ratio, ratio};
    }
    if (kDelta) wgmma_add(terms, erasers, pairs.template columns<kChunkTokens>(kChunkTokens));
    absorb<false>(dk_, terms, writers, pass, kDelta);
    wgmma(terms, writers, pairs.template rows_within<kChunkTokens>(0));
    absorb<true>(dq_, terms, queries, pass, 0);
    if constexpr (kDelta) {
      wgmma(terms, writers, pairs.template rows_within<kChunkTokens>(kChunkTokens));
      absorb<true>(dk_, terms, erasers, pass, 1);
    }
    Block::sync_workers();
  }

  /// Waits for the gradient of some decayed `inputs` by M (side 0) or M', and takes it back through
  /// their decay.
  template <bool kReads>
  ATTNKIT_DEVICE void absorb(Tile& sum, Tile& terms, Operand& inputs, LevelPass pass, int side) {
    wgmma_wait<0>(terms, inputs);
    const auto factor = factors_of(pass);
    const float unit = Block::unit(own_.pair_units[side]);
    for_each_block([&](int first) {
      widen(inputs.template columns<16>(first)).for_each([&](float input, int half, int column) {
        const float term = unit * terms.at(half, first + column);
        change_.at(half, first + column) += (kReads ? -term : term) * input;
        sum.at(half, first + column) += term * factor(kReads, half, first + column);
      });
      pin(sum.columns<16>(first)), pin(change_.columns<16>(first));
    });
  }

  ATTNKIT_DEVICE static int unhoisted_column() { return 2 * (unhoisted_thread() % kLanesPerRow); }

  /// A thread has a channel.
  ATTNKIT_DEVICE void sum_gate_gradients(std::uint64_t clears) const {
    const int channel = seat_.thread();
    float gradient = own_.first[channel / kRowsPerGroup].of[channel % kRowsPerGroup];
    float gradients[kChunkTokens];
#pragma unroll
    for (int token = 0; token < kChunkTokens; ++token) {
      gradients[token] = (clears >> token & 1) != 0 ? 0.0F : gradient;
      gradient += own_.levels.at(token, channel);
    }
    seat_.sync_group();
    own_.levels.write(gradients, block_.plan.d_log_gate.dtype, channel);
  }

  const Block& block_;
  typename Block::Shared& shared_;
  ChannelSums<Element>& own_;
  Seat seat_;
  int channel_ = first_channel() + thread_row();
  Tile dq_, dk_, change_;
};

template <DType kDType>
void launch_channel_gradients(const SpanParams& params, Queue& queue) {
  using Element = ElementOf<kDType>;
  launch_spans<SpanBlock<Element, kSpanChannels, true, ChannelSums<Element>>, ChannelGradients>(
      params, queue);
}

}  // namespace attnkit::gpu::sm90
