// The kernels of linear attention and of the delta rule, as host code sees them.
#pragma once

#include <cstdint>

#include "cuda/linear/rule.h"
#include "cuda/linear/states.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu::linear {

/// One pass over the tokens. A reverse one is the adjoint of the forward one with the same q and k:
/// its state is the state's gradient, its `v` is d_out and its `out` is dv.
struct Scan {
  TensorView q, k, v, out;
  OptionalTensor log_gate{};  ///< the rule's own, for a kernel that loads it in tiles
};

enum class Output : std::uint8_t {
  kNone,
  kUsual,
  kResiduals,  ///< v - k · S, which beta multiplies
};

struct ScanPlan {
  Pieces pieces;
  UpdateRule rule;
  int dim = 0, v_dim = 0;
  bool reverse = false;
  Output output = Output::kUsual;
  States first{}, last{};  ///< for each sequence
  States at_cuts{};

  /// A summary finds each piece's affine map of the state, S -> M S + B, and puts B in `at_cuts`.
  /// The B of a sequence's first piece includes its first state.
  bool summarises = false;
  float* summary_decays = nullptr;  ///< log M for each cut and head, where M is a number
  /// Otherwise M is scanned as further columns, which start here as the identity and have no
  /// values.
  int transition_column = 0;

  StateMarks marks{};
  States marked{};
  Snapshots snapshots{};
  StoredUnits units{};
  TokenValues inverse_norms{};  ///< gets those of q and of k, as two columns

  int block_columns = 0, column_blocks = 1;  ///< a block's columns, and how many share a piece
  int side_by_side = 1;                      ///< how many scans run together
  int place = 0;  ///< among those. Each needs nothing of the ones before it.

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t blocks() const {
    const std::int64_t cuts = std::int64_t{pieces.cuts.count} * pieces.heads;
    return (summarises ? cuts : pieces.count()) * column_blocks;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool reads_queries() const {
    return reverse || output == Output::kUsual;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Piece piece_of(int block) const {
    const int number = block / column_blocks;
    return summarises ? pieces.leading_to_cut(number, reverse) : pieces[number];
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int columns(const Piece& piece) const {
    if (!piece.exists) return 0;
    return transition_column > 0 && !piece.comes_first(reverse) ? transition_column + dim : v_dim;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE HeadState entering(const Piece& piece) const {
    if (piece.comes_first(reverse)) return first.of_head(piece.sequence.index, piece.head);
    return summarises ? HeadState{} : at_cuts.of_head(cut_of(piece, !reverse), piece.head);
  }

  /// An element of `entering(piece)`, or of the identity beside it.
  [[nodiscard]] ATTNKIT_HOST_DEVICE float element(const HeadState& entering, int row,
                                                  int column) const {
    if (entering.data != nullptr && row < dim && column < v_dim) return entering.at(row, column);
    return transition_column > 0 && column - transition_column == row ? 1.0F : 0.0F;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE HeadState leaving(const Piece& piece) const {
    if (summarises) return at_cuts.of_head(cut_of(piece, reverse), piece.head);
    return piece.comes_last(reverse) ? last.of_head(piece.sequence.index, piece.head) : HeadState{};
  }

  /// Those of the piece's sequence, if its head is the first of its group.
  [[nodiscard]] ATTNKIT_HOST_DEVICE float* norms_saved_by(const Piece& piece) const {
    if (piece.head % rule.group != 0) return nullptr;
    return inverse_norms.rows.at<float>(piece.sequence, Axis::kQueries, 0, piece.head / rule.group);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int cut_of(const Piece& piece, bool at_start) const {
    return pieces.cuts.before(piece.sequence, at_start ? piece.tokens.begin : piece.tokens.end);
  }
};

/// Given the values that were written and dv, the other gradients are those of linear attention
/// with two sets of queries: q with scale * d_out, and under the delta rule k with -dv, which sees
/// only earlier tokens. Each span of tokens needs only its two snapshots.
struct GradientPlan {
  Pieces spans;  ///< a head of these is a head of dq and dk
  UpdateRule rule;
  int dim = 0, v_dim = 0;
  int summed_heads = 1;  ///< how many value heads add up to one of those
  Snapshots states, d_states;
  StoredUnits units, d_units;
  TokenValues inverse_norms;
  TokenValues dv, d_beta, d_log_gate;

  [[nodiscard]] ATTNKIT_HOST_DEVICE Range value_heads(const Piece& span) const {
    return {span.head * summed_heads, (span.head + 1) * summed_heads};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int key_head(const Piece& span) const {
    return span.head * summed_heads / rule.group;
  }

  /// A gate that clears has none: rounding errors would be multiplied by its huge size upstream.
  ATTNKIT_HOST_DEVICE static float gate_gradient(float sum, float log_decay) {
    return log_decay == UpdateRule::kLowestLogDecay ? 0.0F : sum;
  }

  ATTNKIT_HOST_DEVICE void write_gate_gradient(float sum, float log_decay, const Sequence& sequence,
                                               int token, int head, int channel = 0) const {
    d_log_gate.write(gate_gradient(sum, log_decay), sequence, token, head, channel);
  }

  /// `side` is 0 for q and 1 for k.
  [[nodiscard]] ATTNKIT_HOST_DEVICE float inverse_norm(const Piece& span, int token,
                                                       int side) const {
    if (!rule.normalizes || token >= span.sequence.q_len) return 1.0F;
    return static_cast<const float*>(
        inverse_norms.rows.data)[inverse_norms.offset(span.sequence, token, key_head(span), side)];
  }
};

struct GradientArrays {
  TensorView q, k, d_out;
  TensorView residuals;  ///< v itself without the delta rule
  TensorView dv;         ///< as the reverse scan stored it
  TensorView states, d_states;
  OptionalTensor log_gate;
  TensorView dq, dk;
  OptionalTensor d_log_gate;
};

/// The kernels of one kind of GPU.
struct Scanner {
  void (*scan)(const Scan& scan, const ScanPlan& plan, Queue& queue);
  void (*gradients)(const GradientArrays& arrays, const GradientPlan& plan, Queue& queue);
  int blocks_per_multiprocessor, columns_per_block, widest_dim;
  int span;  ///< tokens between snapshots, a power of two
  bool sums_heads;
  bool is_tiled;  ///< it needs aligned rows, and its snapshots have the dtype of q
  bool scans_side_by_side = false;
};

/// Token by token in fp32, for any dtype, dims and GPU.
void scan_by_recurrence(const Scan& scan, const ScanPlan& plan, Queue& queue);
void gradients_by_recurrence(const GradientArrays& arrays, const GradientPlan& plan, Queue& queue);
inline constexpr int kRecurrenceColumns = 64, kRecurrenceSpan = 256;

/// Turns the summaries in `plan.at_cuts` into the state at each cut.
void carry_states(const ScanPlan& plan, Queue& queue);

/// Writes the marked states that no scan reaches: zeros for padding, and NaN for a bad mark.
void fill_unreached_marks(const ScanPlan& plan, Queue& queue);

/// Sums `d_log_gate` over all but its heads.
void sum_slope_gradient(const TensorView& d_slope, const TensorView& d_log_gate, Queue& queue);

void step(const LinearStepProblem& problem, const TensorView& out, Queue& queue);

}  // namespace attnkit::gpu::linear
