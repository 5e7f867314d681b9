// Takes one piece through a scan, chunk by chunk:
//   out = (q · kᵀ, weighed by the decays) · v + reads * (q · S),
//   S = kept * S + kᵀ · (writes * v).
// A scan in reverse loads its tokens in reverse, so the kernels know only one direction.
#pragma once

#include <utility>

#include "cpu/linear/decay.h"
#include "cpu/linear/state.h"
#include "cpu/tile_sets.h"

namespace attnkit::cpu::linear {

/// What a scan reports beside its results. Each part is optional.
template <class T>
struct Probes {
  /// Is given the state at the start of each block, which a scan in reverse meets after the block.
  std::function<void(int block, const StateTiles<T>&)> at_block{};
  /// For each of the piece's tokens, `dots` gets its row of `partner` times its output, less what
  /// the token's own key gave to that.
  const TensorView* partner = nullptr;
  T* dots = nullptr;
};

/// Other queries, as long as the values, which read a scan's state from that side. Their outputs
/// are those of a scan with keys and values exchanged, without the work of keeping a second state.
struct SecondReading {
  TensorView q, out;
};

/// One worker's memory. It serves any scan of its problem, whichever way the state lies.
template <class T>
class Scanner {
 public:
  Scanner(const LinearProblem& problem, const TileKernels<T>& kernels)
      : problem_(problem), kernels_(kernels) {
    const int down = tiles_for(problem.attention.qk_dim());
    const int across = tiles_for(problem.attention.v_dim()), widest = std::max(down, across);
    memory_ = allocate<Tile<T>>(std::int64_t{down} * across + 4 * widest + 1);
    Tile<T>* next = memory_.get();
    for (Tile<T>** rows : {&q_, &k_, &v_, &out_}) *rows = std::exchange(next, next + widest);
    weights_ = next;
    state_.tiles = next + 1;
  }

  /// Writes the piece's outputs, and its last state if `leaving` is given.
  void run(const Scan& scan, const SecondReading* second, const Piece& piece,
           const OptionalTensor& entering, const OptionalTensor& leaving, const Probes<T>& probes) {
    start(scan, entering);
    for_each_chunk(piece, scan.reverse, [&](const Chunk& chunk) {
      const int first = chunk.tokens.begin;
      const bool probed = probes.at_block && first % kBlockTokens == 0;
      if (second == nullptr) {
        look_ahead(chunk, {&scan.k, &scan.v, &scan.q, &scan.out});
      } else {
        look_ahead(chunk, {&scan.k, &scan.v, &scan.q, &scan.out, &second->q, &second->out});
      }
      if (probed && !scan.reverse) probes.at_block(first / kBlockTokens, state_);
      take(scan, chunk, [&](const Chunk& part) {
        read(scan, part, StateSide::kKeys, scan.q, scan.out, probes);
        if (second != nullptr) read(scan, part, StateSide::kValues, second->q, second->out, {});
      });
      if (probed && scan.reverse) probes.at_block(first / kBlockTokens, state_);
    });
    if (leaving) store_state(kernels_, state_, *leaving);
  }

  /// Only the last state.
  void summarise(const Scan& scan, const Piece& piece, const OptionalTensor& entering,
                 const TensorView& leaving) {
    start(scan, entering);
    for_each_chunk(piece, scan.reverse, [&](const Chunk& chunk) {
      look_ahead(chunk, {&scan.k, &scan.v});
      take(scan, chunk, [](const Chunk& /*part*/) {});
    });
    store_state(kernels_, state_, leaving);
  }

 private:
  template <class Visit>
  static void for_each_chunk(const Piece& piece, bool reverse, Visit visit) {
    const int count = ceil_div(piece.tokens.size(), kChunkTokens);
    for (int rank = 0; rank < count; ++rank) {
      const int first = piece.tokens.begin + (reverse ? count - 1 - rank : rank) * kChunkTokens;
      visit(Chunk::at(piece, first, reverse));
    }
  }

  void start(const Scan& scan, const OptionalTensor& entering) {
    state_.dim = static_cast<int>(scan.k.shape[3]);
    state_.v_dim = static_cast<int>(scan.v.shape[3]);
    load_state(kernels_, entering, state_);
    decay_.start_piece();
  }

  /// Lists the next chunk's rows in these arrays.
  void look_ahead(const Chunk& chunk, std::initializer_list<const TensorView*> arrays) {
    const int first = chunk.tokens.begin + (chunk.reverse ? -kChunkTokens : kChunkTokens);
    ahead_.count = ahead_.fetched = 0;
    if (!chunk.piece.tokens.contains(first)) return;
    const Chunk next = Chunk::at(chunk.piece, first, false);
    for (const TensorView* array : arrays) {
      if (array->strides[3] != 1) continue;
      const int element = size_of(array->dtype);
      ahead_.arrays[ahead_.count++] = {address_of(*array, chunk.piece.index_of(first)),
                                       array->strides[1] * element, next.size(),
                                       static_cast<int>(array->shape[3]) * element};
    }
  }

  /// Takes a chunk into the state, and calls `read_out(tokens)` on the way.
  template <class ReadOut>
  void take(const Scan& scan, const Chunk& chunk, ReadOut read_out) {
    load_keys_and_values(scan, chunk);
    if (!decay_.has_reset || operands_are_finite(chunk)) {
      read_out(chunk);
      return update_state(chunk);
    }
    // A decay of 0 does not stop a NaN or an infinity, so this goes token by token.
    for (int row = 0; row < chunk.size(); ++row) {
      const Chunk token{chunk.piece, {chunk.token(row), chunk.token(row) + 1}, chunk.reverse};
      load_keys_and_values(scan, token);
      if (decay_.has_reset && !chunk.reverse) load_state(kernels_, std::nullopt, state_);
      read_out(token);
      update_state(token);
      if (decay_.has_reset && chunk.reverse) load_state(kernels_, std::nullopt, state_);
    }
  }

  [[nodiscard]] bool operands_are_finite(const Chunk& chunk) const {
    const auto finite = [&](Tile<T>* rows, int count, int dim) {
      return Vectors<T>{rows, count, dim, Lying::kAsRows}.are_finite(kernels_);
    };
    for (int band = 0; band < tiles_for(state_.dim); ++band) {
      const int rows = std::min(kTileSize, state_.dim - band * kTileSize);
      if (!finite(state_.band(band), rows, state_.v_dim)) return false;
    }
    return finite(k_, chunk.size(), state_.dim) && finite(v_, chunk.size(), state_.v_dim);
  }

  void load_keys_and_values(const Scan& scan, const Chunk& chunk) {
    decay_.advance(kernels_, problem_, chunk);
    kernels_.load_rows(chunk.rows_in(scan.k), static_cast<T>(scan.write_scale), k_);
    kernels_.load_rows(chunk.rows_in(scan.v), 1, v_);
  }

  void read(const Scan& scan, const Chunk& chunk, StateSide side, const TensorView& q,
            const TensorView& out, const Probes<T>& probes) {
    const ArrayRows queries = chunk.rows_in(q), results = chunk.rows_in(out);
    const Tile<T>*keys = k_, *values = v_;
    if (side == StateSide::kValues) std::swap(keys, values);
    const int tokens = chunk.size();
    kernels_.load_columns(queries, static_cast<T>(scan.read_scale), q_);
    kernels_.weigh_earlier_keys(keys, q_, queries.length, tokens, decay_.between, *weights_);
    kernels_.read_state(state_, side, q_, tokens, out_, ahead_);
    if (probes.partner == nullptr) {
      kernels_.sum_over_earlier_keys(*weights_, values, results.length, tokens, decay_.reads, out_);
    } else {
      sum_and_probe(scan, chunk, probes);
    }
    kernels_.store_columns(out_, ones_, results);
  }

  /// Adds each token's own term last: under a strong decay it would drown the others.
  void sum_and_probe(const Scan& scan, const Chunk& chunk, const Probes<T>& probes) {
    const int tokens = chunk.size();
    PerRow<T> own{}, dots;
    for (int row = 0; row < tokens; ++row) own.at[row] = std::exchange(weights_->at[row][row], 0);
    kernels_.sum_over_earlier_keys(*weights_, v_, state_.v_dim, tokens, decay_.reads, out_);
    Tile<T>* columns = q_;  // the queries are done with
    kernels_.load_columns(chunk.rows_in(*probes.partner), 1, columns);
    kernels_.dot_columns(columns, out_, state_.v_dim, tokens, dots);
    for (int row = 0; row < tokens; ++row) {
      probes.dots[chunk.token(row) - chunk.piece.tokens.begin] = dots.at[row];
    }
    kernels_.load_columns(chunk.rows_in(scan.v), 1, columns);
    kernels_.add_scaled_columns(columns, state_.v_dim, tokens, own, out_);
  }

  void update_state(const Chunk& chunk) {
    kernels_.scale_rows(v_, chunk.size(), state_.v_dim, decay_.writes);
    kernels_.write_state(k_, v_, chunk.size(), decay_.kept, state_, ahead_);
  }

  ChunkDecay<T> decay_;
  PerRow<T> ones_ = for_every_row(T{1});
  Lookahead ahead_{};
  const LinearProblem& problem_;
  const TileKernels<T>& kernels_;
  Buffer<Tile<T>> memory_;
  Tile<T>*q_ = nullptr, *k_ = nullptr, *v_ = nullptr, *out_ = nullptr, *weights_ = nullptr;
  StateTiles<T> state_;
};

}  // namespace attnkit::cpu::linear
