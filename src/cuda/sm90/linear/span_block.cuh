// The last kernel of the backward takes spans of tokens side by side. With dV and Z from the scans,
// and M = Γ ⊙ dO Zᵀ β and M' = -Γ ⊙ dV Zᵀ β below the diagonal:
//
//   dQ = γ dO Sᵀ + M K                          q reads
//   dK = -γ dV Sᵀ + M' K                        k reads, under the delta rule
//      + β e Z dSᵀ + Mᵀ Q + M'ᵀ K               k writes
//
// A gate's gradient is the sum of the terms that pass it. So from one token to the next it gains
// k · dk of that token's write and loses q · dq and k · dk of its reads. Each pair is rounded alike
// in both roles, so that it cancels once both tokens are behind. A token's pair with itself passes
// no gate, and is added apart.
//
// This file has what the kernels for both kinds of gate share. Values come in slabs of 64 columns.
#pragma once

#include "cuda/schedule/claim.cuh"
#include "cuda/sm90/linear/chunk.cuh"

namespace attnkit::gpu::sm90 {

inline constexpr int kSlabColumns = linear::StoredUnits::kColumns;
inline constexpr int kSpanWorkers = 2, kSpanWorkerWarps = kSpanWorkers * kWarpsPerGroup;
inline constexpr int kSpanThreads = (kSpanWorkers + 1) * kThreadsPerGroup;

/// The roles of a token: q reads with dO, k reads with dV in order to erase, and k writes Z.
enum Role : std::uint8_t { kQuery, kEraser, kWriter, kRoles };

/// `Own` is the shared memory that only one of the kernels has.
template <class ElementType, int kHeadDim, bool kGatesChannels, class Own>
struct SpanBlock {
  using Element = ElementType;
  static constexpr int kDim = kHeadDim, kChunks = gradient_span(kGatesChannels) / kChunkTokens;
  static constexpr bool kChannels = kGatesChannels;
  static constexpr int kStages = kDim == 128 ? 2 : 3;

  using KeyTile = ChunkTile<Element, kDim>;

  struct Slab {
    ChunkTile<Element> values[kRoles][kChunks];
    KeyTile state, d_state;  ///< transposed
  };

  struct SlabUnits {
    float state, d_state, residuals[kChunks], dv[kChunks];
  };

  struct Shared {
    KeyTile q[kChunks], k[kChunks];  ///< dq and dk take their place
    Slab slabs[kStages];
    SlabUnits units[kStages];
    /// Of the present head: the sums of its gates, and what multiplies each role's values.
    Factors<> level[kChunks], of_roles[kRoles][kChunks];
    Ring<1> keys, factors;
    Ring<kStages> slab_ring;
    Piece span;  ///< with the present head
    Ring<2> claims;
    int claimed[2];  ///< the numbers of spans, and -1 after the last
    Own own;

    ATTNKIT_DEVICE void init() {
      keys.init(1, kSpanWorkerWarps);
      factors.init(1, kSpanWorkerWarps);
      slab_ring.init(1, kSpanWorkerWarps);
      claims.init(1, kChannels ? 2 : 3);
      own.init();
    }
  };

  const SpanParams& params;
  const linear::GradientPlan& plan;
  Shared& shared;

  /// For the one warp that finds the block's spans.
  template <class Visit>
  ATTNKIT_DEVICE void claim_spans(Visit visit) const {
    const auto total = static_cast<int>(plan.spans.count());
    RingWriter claims(shared.claims);
    const auto announce = [&](int number) {
      claims.fill(0, [&](int stage, Mbarrier&) { shared.claimed[stage] = number; });
    };
#pragma unroll 1
    for (int number; (number = claim_work(params.next_span, total, gridDim.x)) < total;) {
      const Piece span = plan.spans[number];
      if (!uniform(span.exists && span.tokens.size() > 0)) continue;
      announce(number);
      visit(span);
    }
    announce(-1);
  }

  /// For the other warps that load or assist.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_span(Visit visit) const {
    RingReader claims(shared.claims);
#pragma unroll 1
    for (int number; (number = uniform(shared.claimed[claims.acquire()])) >= 0;) {
      claims.release();
      visit(plan.spans[number]);
    }
  }

  /// Workers have no registers for their span, and learn of it with its factors.
  ATTNKIT_DEVICE bool await_span(RingReader<1>& factors) const {
    factors.acquire();
    return __any_sync(kAllLanes, shared.span.exists);
  }

  ATTNKIT_DEVICE static void sync_workers() {
    named_barrier_sync(kSpanWorkers, kSpanWorkers * kThreadsPerGroup);
  }

  template <class Visit>
  ATTNKIT_DEVICE void for_each_head(const Piece& span, Visit visit) const {
    const int first = uniform(plan.value_heads(span).begin);
#pragma unroll 1
    for (int head = first; head < first + plan.summed_heads; ++head) visit(head);
  }

  ATTNKIT_DEVICE static float unit(const float& stored) {
    return kNeedsUnits<Element> ? stored : 1.0F;
  }

  ATTNKIT_DEVICE int token(int chunk, int row) const {
    return shared.span.tokens.begin + chunk * kChunkTokens + row;
  }

  /// Whether the reverse scan stored W itself for a token, and not beta W. The eraser's
  /// factor then has beta.
  ATTNKIT_DEVICE bool stored_whole(int chunk, int row) const {
    return !(fabsf(shared.of_roles[kWriter][chunk].of[row] +
                   shared.of_roles[kEraser][chunk].of[row]) > 0.0F);
  }

  /// Makes dv of what the reverse scan stored. In bf16 that mostly is dv already.
  ATTNKIT_DEVICE void complete_dv(const Slab& slab, const SlabUnits& units, int chunk,
                                  const Seat& seat, int first_column) const {
    const auto is_whole = [&](int half) { return stored_whole(chunk, seat.row(half)); };
    if (!kNeedsUnits<Element> && !__any_sync(kAllLanes, is_whole(0) || is_whole(1))) [[likely]] {
      return;
    }
    const Piece& span = shared.span;
    const auto lacking = [&](int half) {
      if (!is_whole(half)) return 1.0F;
      return plan.rule.beta.read(span.sequence, token(chunk, seat.row(half)), span.head);
    };
    const PerRow factors = unit(units.dv[chunk]) * PerRow{lacking(0), lacking(1)};
    auto dv = widen(slab.values[kEraser][chunk].load_rows(seat.first_row()));
    dv *= factors;
    const auto row_at = [&](int half) {
      auto* row = plan.dv.rows.at<Element>(span.sequence, Axis::kQueries,
                                           token(chunk, seat.row(half)), span.head);
      return row != nullptr && factors.of[half] != 1.0F ? row + first_column : nullptr;
    };
    store_rows(narrow<Element>(dv), row_at, plan.v_dim - first_column);
  }

  /// d_beta is W · Z.
  ATTNKIT_DEVICE void write_d_beta(PerRow stored_dots, int chunk, const Seat& seat) const {
    const int half = lane_index() % kLanesPerRow;
    if (half > 1) return;
    const int row = seat.row(half);
    float gradient = half == 0 ? stored_dots.of[0] : stored_dots.of[1];
    if (!stored_whole(chunk, row)) {
      gradient *= __fdividef(-shared.of_roles[kEraser][chunk].of[row],
                             shared.of_roles[kWriter][chunk].of[row]);
    }
    plan.d_beta.write(gradient, shared.span.sequence, token(chunk, row), shared.span.head);
  }

  /// A thread's part of the elements whose column is `shift` more than their row.
  ATTNKIT_DEVICE static PerRow diagonal_of(Accumulator<kChunkTokens>& pairs, const Seat& seat,
                                           int shift = 0) {
    const int own = shift + seat.row(0) - thread_column();
    PerRow found{};
    pairs.for_each([&](float value, int half, int column) {
      if (column / 8 % 2 == half && column - 8 * half == own) found.of[half] = value;
    });
    return found;
  }

  /// S · dS for 16 channels.
  ATTNKIT_DEVICE static PerRow state_overlap(const Slab& slab, const SlabUnits& units, int first) {
    RowDots<Element> dots;
    dots.add(slab.state.load_columns(first), slab.d_state.load_columns(first));
    return unit(units.state) * unit(units.d_state) * dots.of_rows();
  }

  /// Calls `visit(value, element, half)` with the element of `tile` that is in each value's place.
  template <int kColumns, class Visit>
  ATTNKIT_DEVICE static void zip(Accumulator<kColumns>& values, const KeyTile& tile,
                                 const Seat& seat, Visit visit) {
#pragma unroll
    for (int first = 0; first < kColumns; first += 16) {
      auto block = widen(tile.template load_rows<16>(seat.first_row(), first));
      values.template columns<16>(first).for_each(
          [&](float& value, int half, int column) { visit(value, block.at(half, column), half); });
    }
  }

  /// A thread's part of the dot product of each row with that of `tile`.
  template <int kColumns>
  ATTNKIT_DEVICE static PerRow dot(Accumulator<kColumns>& values, const KeyTile& tile,
                                   const Seat& seat) {
    PerRow sums{};
    zip(values, tile, seat,
        [&](float a, float b, int half) { sums.of[half] = fmaf(a, b, sums.of[half]); });
    return sums;
  }

  ATTNKIT_DEVICE static void add_rows(Accumulator<kDim>& sums, PerRow factors, const KeyTile& tile,
                                      const Seat& seat) {
    zip(sums, tile, seat,
        [&](float& sum, float term, int half) { sum = fmaf(factors.of[half], term, sum); });
  }

  ATTNKIT_DEVICE auto back_through_norm(Accumulator<kDim>& gradient, const KeyTile& input,
                                        const Seat& seat) const {
    if (plan.rule.normalizes) {
      PerRow along{}, squares{};
      zip(gradient, input, seat, [&](float term, float element, int half) {
        along.of[half] = fmaf(term, element, along.of[half]);
        squares.of[half] = fmaf(element, element, squares.of[half]);
      });
      squares = sum_along_rows(squares);
      const PerRow norms{linear::inverse_norm(squares.of[0]), linear::inverse_norm(squares.of[1])};
      add_rows(gradient, -1.0F * norms * norms * sum_along_rows(along), input, seat);
    }
    return narrow<Element>(gradient);
  }
};

}  // namespace attnkit::gpu::sm90
