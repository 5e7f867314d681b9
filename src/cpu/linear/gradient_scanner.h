// Takes one piece through the backward pass: forwards for its states, then backwards for theirs.
//
// Given U, the delta rule is linear attention with two sets of queries. One is Q, whose results
// have the gradient d_out. The other is K, whose results are the errors, with the gradient -dV.
#pragma once

#include <optional>

#include "cpu/linear/gate_gradient.h"
#include "cpu/linear/scanner.h"

namespace attnkit::cpu::linear {

/// A piece's part of the gradients. The last two may be absent.
struct PieceGradients {
  StridedMatrix d_out, dq, dk, dv, d_beta, d_log_gate;
  bool adds = false;  ///< whether dq and dk hold other heads' sums
};

/// One worker's memory.
template <class T>
class GradientScanner : public Scanner<T> {
  using Base = Scanner<T>;
  using Base::ahead_, Base::corrects_, Base::decay_, Base::dim_, Base::errors_, Base::in_,
      Base::kernels_, Base::length_, Base::minus_beta_, Base::problem_, Base::state_, Base::tiles_;
  using Base::kDecayed, Base::kErrors, Base::kK, Base::kQ, Base::kResults, Base::kU, Base::kWeights;
  using Base::keys, Base::look_ahead, Base::take, Base::tiles, Base::values;
  using typename Base::Operand, typename Base::Values;
  using Gates = GateGradient<T>;

 public:
  GradientScanner(const LinearProblem& problem, const TileKernels<T>& kernels, int longest,
                  bool trains_gates)
      : Base(problem, kernels),
        v_dim_(problem.attention.v_dim()),
        gradients_(kGradients, kTileSize, std::max(dim_, v_dim_)),
        d_states_(1, dim_, v_dim_),
        at_blocks_(corrects_ || trains_gates ? ceil_div(longest, kBlockTokens) : 0, dim_, v_dim_),
        replayed_(corrects_ ? ceil_div(std::min(longest, kBlockTokens), kChunkTokens) : 0, v_dim_,
                  dim_),
        all_errors_(allocate<T>(corrects_ ? std::int64_t{longest} * v_dim_ : 0)) {
    // The delta rule finds all of a block's changes at once.
    if (trains_gates) gates_.emplace(problem, kernels, corrects_ ? kBlockTokens : longest);
  }

  [[nodiscard]] TileMatrix<T> d_state() const { return d_states_[0]; }

  /// Writes the gradients, leaves `d_state` and returns the sum of the gates' gradients.
  double differentiate(const Piece& piece, const StridedMatrix& entering,
                       const StridedMatrix& d_leaving, const PieceGradients& gradients) {
    this->start(piece, entering);
    to_ = gradients;
    errors_ = corrects_ ? contiguous_matrix(all_errors_.get(), length_, v_dim_) : StridedMatrix{};
    go_forwards();
    load_state(tiles_, d_leaving, d_state());
    double total = 0;
    for (int number = ceil_div(length_, kBlockTokens) - 1; number >= 0; --number) {
      const Range block{number * kBlockTokens, std::min((number + 1) * kBlockTokens, length_)};
      if (corrects_ && block.end < length_) replay(block, at_blocks_[number]);
      go_backwards(block, true);
      if (gates_) total += gates_->write(in_, block, at_blocks_[number], d_state(), to_.d_log_gate);
    }
    return total;
  }

  /// Only `d_state`, which needs no state.
  void summarise_backwards(const Piece& piece, const StridedMatrix& d_leaving,
                           const StridedMatrix& d_out) {
    this->start(piece, {});
    to_ = {};
    to_.d_out = d_out;
    load_state(tiles_, d_leaving, d_state());
    go_backwards({0, length_}, false);
  }

 private:
  enum Gradient : std::uint8_t { kDOut, kDErrors, kDKeys, kDScores, kDOverlaps, kGradients };

  [[nodiscard]] Tile<T>* of(Gradient gradient) const { return gradients_[gradient].tiles; }
  /// The transposed state before the chunk from `first`, once its block is replayed.
  [[nodiscard]] TileMatrix<T> state_before(int first) const {
    return replayed_[first % kBlockTokens / kChunkTokens];
  }

  /// Keeps the errors, and leaves the last block as if replayed. Without errors it can give dq at
  /// once, and no block has to be replayed.
  void go_forwards() {
    const StridedMatrix none;
    for (int first = 0; first < length_; first += kChunkTokens) {
      if ((corrects_ || gates_) && first % kBlockTokens == 0) {
        std::copy_n(state_.tiles, state_.tile_count(), at_blocks_[first / kBlockTokens].tiles);
      }
      if (corrects_) {
        const bool is_in_last_block = first / kBlockTokens == (length_ - 1) / kBlockTokens;
        if (is_in_last_block) kernels_.transpose(state_, state_before(first).tiles);
        look_ahead(first + kChunkTokens, {&in_.k, &in_.v, &in_.log_gate, &errors_});
        take(first, Values::kGiven,
             [&](Range chunk) { tiles_.store_rows(tiles(kErrors), rows_of(errors_, chunk)); });
        continue;
      }
      const bool needs_q = gates_ || problem_.normalize_qk;
      look_ahead(first + kChunkTokens,
                 {&in_.k, &in_.v, &in_.log_gate, &to_.d_out, &to_.dq, needs_q ? &in_.q : &none});
      take(first, Values::kGiven, [&](Range chunk) {
        if (needs_q) this->load_queries(chunk, 1);
        load_d_out(chunk);
        decay_.dot_values(values(of(kDOut)), tiles(kU), *of(kDScores), ahead_);
        write_dq(chunk, state_);
      });
    }
  }

  void replay(Range block, const TileMatrix<T>& entering) {
    std::copy_n(entering.tiles, entering.tile_count(), state_.tiles);
    for (int first = block.begin;; first += kChunkTokens) {
      kernels_.transpose(state_, state_before(first).tiles);
      const int next = first + kChunkTokens;
      if (next >= block.end) return;
      if (next + kChunkTokens < block.end) {
        look_ahead(next, {&in_.k, &errors_, &in_.log_gate});
      } else {
        look_back(next);
      }
      take(first, Values::kSolved, Base::ignore);
    }
  }

  void look_back(int first) {
    const StridedMatrix none;
    look_ahead(first, {&in_.k, corrects_ ? &errors_ : &in_.v, &in_.log_gate, &in_.q, &to_.d_out,
                       &to_.dv, &to_.dk, corrects_ ? &to_.dq : &none});
  }

  /// Takes `d_state` from the end of some whole chunks to their start.
  void go_backwards(Range tokens, bool writes) {
    const auto load = [&](Range chunk) {
      this->load_keys(chunk);
      this->load_queries(chunk, 1);
      load_d_out(chunk);
      if (writes) this->load_values(chunk, Values::kSolved);
    };
    for (int first = round_up(tokens.end, kChunkTokens); first > tokens.begin;) {
      first -= kChunkTokens;
      if (!writes) {
        look_ahead(first - kChunkTokens, {&in_.k, &in_.log_gate, &in_.q, &to_.d_out});
      } else if (corrects_ && first == tokens.begin) {
        look_ahead(first - kBlockTokens, {&in_.k, &errors_, &in_.log_gate});
      } else {
        look_back(first - kChunkTokens);
      }
      const Range chunk = chunk_at(first, tokens);
      const TileMatrix<T> none, before = writes && corrects_ ? state_before(first) : none;
      load(chunk);
      if (!this->must_be_cut(
              {keys(kQ), values(of(kDOut)), d_state(), before, writes ? values(kU) : none})) {
        take_back(chunk, before, writes);
        continue;
      }
      for (Range run{chunk.end, chunk.end}; run.end > first; run.end = run.begin) {
        for (--run.begin; run.begin > first && !in_.resets(run.begin);) --run.begin;
        const bool resets = in_.resets(run.begin);
        load(run);
        take_back(run, resets ? none : before, writes);
        if (resets) clear(d_state());
      }
    }
  }

  void load_d_out(Range chunk) {
    const auto scale = static_cast<T>(problem_.attention.scale);
    tiles_.load_rows(rows_of(to_.d_out, chunk, this->rows_), scale, of(kDOut));
  }

  /// `before` is the transposed state that enters the chunk, or without tiles is zero.
  void take_back(Range chunk, const TileMatrix<T>& before, bool writes) {
    if (writes || corrects_) find_du();
    if (writes) {
      write_dv(chunk);
      decay_.dot_values(values(of(kDOut)), tiles(kU), *of(kDScores), ahead_);
      if (corrects_) write_dq(chunk, before);
      write_dk(chunk, before);
    }
    this->write_state(Side::kEarlier, kQ, of(kDOut), decay_.take_kept(), d_state());
    if (corrects_) this->write_state(Side::kEarlier, kK, of(kDErrors), nullptr, d_state());
  }

  void find_du() {
    Tile<T>*du = tiles(kResults), &weights = *tiles(kWeights);
    this->read_state(Side::kLater, kK, d_state(), false, du);
    decay_.dot_keys(keys(kQ), tiles(kK), weights, ahead_);
    kernels_.sum_pairs(Side::kLater, weights, values(of(kDOut)), true, du, ahead_);
    if (!corrects_) return;
    decay_.dot_keys(keys(kK), tiles(kK), weights, ahead_);
    kernels_.substitute(Side::kLater, weights, values(of(kDErrors)), minus_beta_, du, ahead_);
  }

  void write_dv(Range chunk) {
    Tile<T>* du = tiles(kResults);
    if (is_present(to_.d_beta)) {
      PerRow<T> dots;
      kernels_.dot_rows(values(kErrors), du, dots);
      for (int row = 0; row < chunk.size(); ++row) {
        write_real(address_in(to_.d_beta, chunk.begin + row), to_.d_beta.dtype, 0, -dots.at[row]);
      }
    }
    if (corrects_) kernels_.scale_rows(values(of(kDErrors)), for_every_row(T{-1}), du);
    tiles_.store_rows(du, rows_of(to_.dv, chunk));
  }

  /// What `rows` get from the pairs of different tokens, and from the state on that side.
  void sum_side(Side side, Tile<T>* rows, const TileMatrix<T>& state, Gradient weights,
                Operand terms, Tile<T>* sums) {
    if (state.tiles == nullptr) {
      clear(keys(sums));
    } else {
      if (corrects_ && side == Side::kEarlier) {  // from `state_before`, so already transposed
        kernels_.multiply(values(rows), state, false, sums, ahead_);
      } else {
        kernels_.multiply_transposed(values(rows), state, *tiles(kDecayed), sums, ahead_);
      }
      decay_.apply(side, keys(sums), sums);
    }
    decay_.sum_keys(side, *of(weights), keys(terms), sums, ahead_);
  }

  void write_dq(Range chunk, const TileMatrix<T>& before) {
    Tile<T>* dq = tiles(kResults);
    sum_side(Side::kEarlier, of(kDOut), before, kDScores, kK, dq);
    if (gates_) gates_->add(Gates::kQuery, chunk, keys(kQ), dq);
    finish(chunk, kQ, kK, this->q_factors_, to_.dq);
  }

  void write_dk(Range chunk, const TileMatrix<T>& before) {
    Tile<T>* dk = tiles(kResults);
    sum_side(Side::kLater, tiles(kU), d_state(), kDScores, kQ, dk);
    if (corrects_) {
      decay_.dot_values(values(of(kDErrors)), tiles(kU), *of(kDOverlaps), ahead_);
      decay_.sum_keys(Side::kLater, *of(kDOverlaps), keys(kK), dk, ahead_);
    }
    if (gates_) gates_->add(Gates::kWritingKey, chunk, keys(kK), dk);
    if (corrects_) {
      sum_side(Side::kEarlier, of(kDErrors), before, kDOverlaps, kK, of(kDKeys));
      if (gates_) gates_->add(Gates::kReadingKey, chunk, keys(kK), of(kDKeys));
      kernels_.add_rows(keys(of(kDKeys)), for_every_row(T{1}), dk);
    }
    finish(chunk, kK, kQ, this->k_factors_, to_.dk);
  }

  /// Adds what each token gives itself to the gradient of q or k, and writes that.
  void finish(Range chunk, Operand own, Operand other, const PerRow<T>& normalisers,
              const StridedMatrix& to) {
    const TileMatrix<T> gradient = keys(kResults);
    PerRow<T> factors;
    for (int row = 0; row < gradient.rows; ++row) factors.at[row] = of(kDScores)->at[row][row];
    kernels_.add_rows(keys(other), factors, gradient.tiles);
    if (problem_.normalize_qk) {
      kernels_.dot_rows(gradient, tiles(own), factors);
      for (int row = 0; row < gradient.rows; ++row) factors.at[row] = -factors.at[row];
      kernels_.add_rows(keys(own), factors, gradient.tiles);
      kernels_.scale_rows(gradient, normalisers, gradient.tiles);
    }
    if (to_.adds) {
      tiles_.load_rows(rows_of(to, chunk, gradient.rows), 1, tiles(kDecayed));
      kernels_.add_rows(keys(kDecayed), for_every_row(T{1}), gradient.tiles);
    }
    tiles_.store_rows(gradient.tiles, rows_of(to, chunk));
  }

  int v_dim_;
  PieceGradients to_;
  TileMatrices<T> gradients_, d_states_;
  TileMatrices<T> at_blocks_;  ///< the state before each block
  TileMatrices<T> replayed_;   ///< for `state_before`
  Buffer<T> all_errors_;
  std::optional<Gates> gates_;
};

}  // namespace attnkit::cpu::linear
