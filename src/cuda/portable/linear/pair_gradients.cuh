// The gradients of a span of 64 tokens under one gate for each head. A warp has the dq and dk of
// one chunk, summed over a group's value heads. The two snapshots give what its tokens read from
// and write to the rest of the sequence, and M and M' have all the pairs within the span.
//
// A gate's gradient is the sum of the terms that pass it. A pair's term is M ⊙ Q Kᵀ or M' ⊙ K Kᵀ.
// It joins the sum at its writer and leaves it at its reader, as the same number.
#pragma once

#include "cuda/portable/linear/span.cuh"

namespace attnkit::gpu::portable {

template <int kDim>
class PairGradients {
  static constexpr Precision kPrecision = Precision::kBFloat16;
  static constexpr int kChunks = kPairedSpan / kChunk, kColumns = 64;
  /// Of M or M', on and below the diagonal. Two warps share those of each.
  static constexpr int kSquares = kChunks * (kChunks + 1) / 2, kOwnSquares = kSquares / 2;

  using Operand = Block<kPrecision>;
  using KeyTile = TokenTile<kPrecision, kPairedSpan, kDim>;
  using ValueTile = TokenTile<kPrecision, kPairedSpan, kColumns>;
  using Factors = TokenFactors[kChunks];

 public:
  static constexpr int kThreads = kChunks * kWarpSize, kBlocks = kDim == 64 ? 3 : 2;

  struct Shared {
    KeyTile q, k;
    KeyTile snapshots[2];  ///< a slab of S and of dS, transposed; in the end dq and dk
    union {
      ValueTile values[kRoles];
      struct {
        ValueTile pairs[2];  ///< M and M'
        TokenFactors of_readers[2][kChunks][kChunks], of_writers[2][kChunks][kChunks];
      };
    };
    Factors level;  ///< the sum of the gates so far, in powers of two
    Factors of_roles[kRoles], betas, changes;
    float first[kChunks];  ///< these add up to the first token's gradient
    linear::Piece span;
    Slab slab;
  };

  ATTNKIT_DEVICE PairGradients(const SpanParams& params, Shared& shared)
      : params_(params),
        plan_(params.plan),
        shared_(shared),
        span_(shared.span),
        slab_(shared.slab) {}

  ATTNKIT_DEVICE void run() {
#pragma unroll 1
    for (int head = plan_.value_heads(span_).begin;;) {
      shared_.slab.find(params_, span_, head, 0, plan_.v_dim);
      __syncthreads();
      Square pairs[kOwnSquares] = {};
      take_slabs(pairs);
      weigh(pairs);
      __syncthreads();
      add_pairs();
      if (warp_ == 0 && plan_.d_log_gate.exist()) write_gates();
      if (slab_.ends_span) break;
      head = slab_.head + 1;
      __syncthreads();
    }
    for_each_channel([&](int channel) {
      shared_.snapshots[0].put(Operand::of(dq_.template columns<kChunk>(channel)), own_row(),
                               channel);
      shared_.snapshots[1].put(Operand::of(dk_.template columns<kChunk>(channel)), own_row(),
                               channel);
    });
    __syncthreads();
    finish_rows<kThreads>(shared_.snapshots[0], shared_.q, slab_.dq, span_.tokens.begin,
                          plan_.rule);
    finish_rows<kThreads>(shared_.snapshots[1], shared_.k, slab_.dk, span_.tokens.begin,
                          plan_.rule);
  }

 private:
  /// The chunks of a square's readers and writers.
  struct Place {
    int i, j;
  };

  ATTNKIT_DEVICE int own_row() const { return warp_ * kChunk; }
  ATTNKIT_DEVICE Role own_role() const { return static_cast<Role>(warp_ / 2); }
  ATTNKIT_DEVICE bool has_squares() const { return own_role() == kQuery || plan_.rule.is_delta(); }

  /// One warp has the first and the last row of squares, and the other the two between.
  ATTNKIT_DEVICE Place place_of(int square) const {
    const int upper = unhoisted(warp_) % 2;  // kept addresses would spill
    return square <= upper ? Place{upper, square} : Place{kChunks - 1 - upper, square - upper - 1};
  }

  template <class Visit>
  ATTNKIT_DEVICE static void for_each_channel(Visit visit) {
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kChunk) visit(channel);
  }

  /// Sums over the value columns.
  ATTNKIT_DEVICE void take_slabs(Square (&pairs)[kOwnSquares]) {
    const bool is_delta = plan_.rule.is_delta();
    PerRow reads{}, writes{}, overlap{};
#pragma unroll 1
    for (int column = 0; column < plan_.v_dim; column += kColumns) {
      load(column);
      if (column == 0 && warp_ == 0) find_factors();
      await_tiles();
      reads = reads + add_state_terms<kQuery>(dq_, shared_.q);                 // dQ += γ dO Sᵀ
      if (is_delta) reads = reads + add_state_terms<kEraser>(dk_, shared_.k);  // dK -= γ dV Sᵀ
      writes = writes + add_state_terms<kWriter>(dk_, shared_.k);              // dK += β e Z dSᵀ
      if (plan_.d_log_gate.exist()) overlap = overlap + state_overlap();
      if (has_squares()) multiply(pairs);
      if (is_delta) {
        const PerRow beta = shared_.betas[warp_].rows();
        complete_dv(shared_.values[kEraser], own_row(), slab_.values[kEraser].from_column(column),
                    span_.tokens.begin + own_row(),
                    {lacking_share(beta.of[0]), lacking_share(beta.of[1])});
      }
      __syncthreads();
    }
    shared_.changes[warp_] = sum_along_rows(writes - reads);
    const float kept = thread_column() == 0 ? fast_exp2(last_level()) : 0.0F;
    const float first =
        sum_over<kWarpSize>(reads.of[0] + reads.of[1] + kept * (overlap.of[0] + overlap.of[1]));
    if (lane_index() == 0) shared_.first[warp_] = first;
  }

  ATTNKIT_DEVICE void load(int column) const {
    const int first = span_.tokens.begin;
    if (column == 0 && slab_.starts_span) {
      shared_.q.template load<kThreads>(slab_.q, first),
          shared_.k.template load<kThreads>(slab_.k, first);
    }
#pragma unroll
    for (int role = 0; role < kRoles; ++role) {
      if (role == kEraser && !plan_.rule.is_delta()) continue;
      shared_.values[role].template load<kThreads>(slab_.values[role].from_column(column), first);
    }
    for (int side : {0, 1})
      shared_.snapshots[side].template load<kThreads>(slab_.snapshots[side], column);
  }

  /// A lane has two neighbouring tokens.
  ATTNKIT_DEVICE void find_factors() const {
    const linear::UpdateRule& rule = plan_.rule;
    const int own = 2 * lane_index(), first = span_.tokens.begin + own;
    linear::Fetched gates[2], betas[2];
    float2 norms[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      gates[i] = slab_.gates.gates.fetch(first + i), betas[i] = slab_.gates.betas.fetch(first + i);
      norms[i] = slab_.inverse_norms(plan_, first + i);
    }
    const auto log_decay = [&](int i) {
      return kLog2E * rule.log_decay(rule.log_gate.value(gates[i]), slab_.gates.slope,
                                     first + i < span_.tokens.end);
    };
    const float before =
        __shfl_up_sync(kAllLanes, sum_through_lane(log_decay(0) + log_decay(1)), 1);
    float level = lane_index() > 0 ? before : 0.0F;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto at = [&](Factors& factors) -> float& {
        return factors[own / kChunk].of[own % kChunk + i];
      };
      const float beta = at(shared_.betas) = rule.strength(betas[i]);
      at(shared_.level) = level += log_decay(i);
      at(shared_.of_roles[kQuery]) = rule.scale * norms[i].x;
      at(shared_.of_roles[kEraser]) = -lacking_share(beta) * norms[i].y;
      at(shared_.of_roles[kWriter]) = beta * norms[i].y;
    }
  }

  ATTNKIT_DEVICE float last_level() const { return shared_.level[kChunks - 1].of[kChunk - 1]; }

  /// Returns a thread's parts of the terms' dot products with the rows of `input`.
  template <Role kRole>
  ATTNKIT_DEVICE PerRow add_state_terms(Accumulator<kDim>& gradient, const KeyTile& input) const {
    PerRow factors = shared_.level[warp_].rows(), dots{};
    for (float& level : factors.of)
      level = fast_exp2(kRole == kWriter ? last_level() - level : level);
    factors = factors * shared_.of_roles[kRole][warp_].rows();
    Operand values[kColumns / kChunk];
#pragma unroll
    for (int column = 0; column < kColumns; column += kChunk) {
      values[column / kChunk] = shared_.values[kRole].left(own_row(), column);
    }
    for_each_channel([&](int channel) {
      Square terms{};
#pragma unroll
      for (int column = 0; column < kColumns; column += kChunk) {
        add_product(terms, values[column / kChunk],
                    shared_.snapshots[kRole == kWriter].template right<true>(column, channel));
      }
      Square& sums = gradient.template columns<kChunk>(channel);
      sums = sums + terms * along_rows(factors);
      add_along_rows(dots, terms, input.values(own_row(), channel));
    });
    return dots * factors;
  }

  /// S · dS for the warp's 16 columns of the slab.
  ATTNKIT_DEVICE PerRow state_overlap() const {
    Square products{};
    for_each_channel([&](int channel) {
      add_product(products, shared_.snapshots[0].left(own_row(), channel),
                  shared_.snapshots[1].right(own_row(), channel));
    });
    return diagonal_of(products);
  }

  /// M += dO Zᵀ, or M' += dV Zᵀ
  ATTNKIT_DEVICE void multiply(Square (&pairs)[kOwnSquares]) const {
#pragma unroll
    for (int square = 0; square < kOwnSquares; ++square) {
      const auto [i, j] = place_of(square);
#pragma unroll
      for (int column = 0; column < kColumns; column += kChunk) {
        add_product(pairs[square], shared_.values[own_role()].left(i * kChunk, column),
                    shared_.values[kWriter].right(j * kChunk, column));
      }
    }
  }

  /// Leaves the squares in shared memory with their factors, and their terms of the gates' sums.
  ATTNKIT_DEVICE void weigh(Square (&pairs)[kOwnSquares]) const {
    if (!has_squares()) return;
    const Role role = own_role();
#pragma unroll
    for (int square = 0; square < kOwnSquares; ++square) {
      const auto [i, j] = place_of(square);
      const int lead = (i - j) * kChunk;
      if (role == kEraser && i == j) write_d_beta(diagonal_of(pairs[square]), i);
      Square decays = along_rows(shared_.level[i].rows()) - shared_.level[j].columns();
      decays.for_each([](float& level, int, int) { level = fast_exp2(level); });
      const Square weighed = pairs[square] * decays * along_rows(shared_.of_roles[role][i].rows()) *
                             shared_.of_roles[kWriter][j].columns();
      // q also reads what its own token writes.
      const auto is_read = [&](int row, int column) {
        return lead + row + (role == kQuery) > column;
      };
      shared_.pairs[role].put(Operand::of(only(weighed, is_read)), i * kChunk, j * kChunk);
      if (!plan_.d_log_gate.exist()) continue;

      Square terms{};
      for_each_channel([&, i = i, j = j](int channel) {
        add_product(terms, (role == kQuery ? shared_.q : shared_.k).left(i * kChunk, channel),
                    shared_.k.right(j * kChunk, channel));
      });
      terms = only(terms * weighed, [&](int row, int column) { return lead + row > column; });
      PerRow of_readers{};
      add_along_rows(of_readers, terms, along_rows({1.0F, 1.0F}));
      shared_.of_readers[role][i][j] = sum_along_rows(of_readers);
      sum_down_columns(shared_.of_writers[role][i][j].of, terms);
    }
  }

  /// d_beta is W · Z.
  ATTNKIT_DEVICE void write_d_beta(PerRow stored_dots, int chunk) const {
    const int half = lane_index() % kLanesPerRow;
    if (half > 1) return;
    const float share =
        linear::UpdateRule::stored_share(shared_.betas[chunk].of[row_in_square(half)]);
    plan_.d_beta.write(__fdividef(half == 0 ? stored_dots.of[0] : stored_dots.of[1], share),
                       span_.sequence, span_.tokens.begin + chunk * kChunk + row_in_square(half),
                       slab_.head);
  }

  ATTNKIT_DEVICE void add_pairs() {
    const auto add = [&](Accumulator<kDim>& sums, const Operand& pairs, const KeyTile& rows,
                         int first) {
      for_each_channel([&](int channel) {
        add_product(sums.template columns<kChunk>(channel), pairs,
                    rows.template right<true>(first, channel));
      });
    };
    const bool is_delta = plan_.rule.is_delta();
    const ValueTile &m = shared_.pairs[kQuery], &erased = shared_.pairs[kEraser];
#pragma unroll 1
    for (int first = 0; first <= own_row(); first += kChunk) {
      add(dq_, m.left(own_row(), first), shared_.k, first);                     // dQ += M K
      if (is_delta) add(dk_, erased.left(own_row(), first), shared_.k, first);  // dK += M' K
    }
#pragma unroll 1
    for (int first = own_row(); first < kPairedSpan; first += kChunk) {
      add(dk_, m.template left<true>(first, own_row()), shared_.q, first);  // dK += Mᵀ Q + M'ᵀ K
      if (is_delta) add(dk_, erased.template left<true>(first, own_row()), shared_.k, first);
    }
  }

  ATTNKIT_DEVICE void write_gates() const {
    const auto change_at = [&](int token) {
      const int chunk = token / kChunk, at = token % kChunk;
      float change = shared_.changes[chunk].of[at];
#pragma unroll
      for (int role = kQuery; role <= kEraser; ++role) {
#pragma unroll
        for (int other = 0; other < kChunks; ++other) {
          if (role == kEraser && !plan_.rule.is_delta()) break;
          if (other <= chunk) change -= shared_.of_readers[role][chunk][other].of[at];
          if (other >= chunk) change += shared_.of_writers[role][other][chunk].of[at];
        }
      }
      return change;
    };
    const float first = sum_over<kChunks>(shared_.first[lane_index() % kChunks]);
    write_gate_gradients(plan_, span_, slab_, first, change_at);
  }

  const SpanParams& params_;
  const linear::GradientPlan& plan_;
  Shared& shared_;
  const linear::Piece& span_;
  const Slab& slab_;
  const int warp_ = uniform(threadIdx.x / kWarpSize);
  Accumulator<kDim> dq_{}, dk_{};
};

}  // namespace attnkit::gpu::portable
