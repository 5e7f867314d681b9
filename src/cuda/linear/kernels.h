// The kernels of linear attention as host code sees them.
#pragma once

#include <cstdint>

#include "core/linear/problem.h"
#include "cuda/linear/pieces.h"
#include "cuda/runtime/queue.h"
#include "cuda/runtime/rows.h"
#include "cuda/softmax/modifiers.h"

namespace attnkit::gpu::linear {

/// How much of the state each token keeps.
struct Gates {
  HeadValues slope;
  Rows log_gate;
  DType log_gate_dtype = DType::kFloat32;

  static Gates of(const LinearProblem& problem) {
    return {HeadValues::of(problem.slope), Rows::of(problem.log_gate),
            problem.log_gate ? problem.log_gate->dtype : DType::kFloat32};
  }

  /// In natural logarithms, and 0 past the sequence's end. The floor, whose exponential is already
  /// 0, keeps sums finite and their differences accurate.
  [[nodiscard]] ATTNKIT_HOST_DEVICE float log_decay(const Sequence& sequence, int head,
                                                    int token) const {
    constexpr float kFloor = -110.0F;
    if (token >= sequence.q_len) return 0.0F;
    float value = slope.data != nullptr ? -slope[head] : 0.0F;
    if (log_gate.data != nullptr) {
      value += read_real<float>(log_gate.data, log_gate_dtype,
                                log_gate.offset(sequence, Axis::kQueries, token, head));
    }
    return value < kFloor ? kFloor : value;
  }
};

/// What a scan kernel is told, apart from its q, k, v and out.
struct ScanPlan {
  Pieces pieces;
  Gates gates;
  States entering;  ///< for each slot
  States leaving;   ///< for each sequence; in a summary, for each slot
  /// When set, the scan only summarises each piece that another follows: it makes no output, and
  /// writes here the logarithm of how much of the entering state the piece keeps.
  float* summary_decays = nullptr;
  bool reverse = false;
  float read_scale = 1.0F, write_scale = 1.0F;

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool summarises() const { return summary_decays != nullptr; }

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool runs(const Piece& piece) const {
    return piece.exists() && !(summarises() && piece.comes_last(reverse));
  }

  /// Where in `leaving` a piece's state goes, or -1 for nowhere.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int leaves_at(const Piece& piece) const {
    if (summarises()) return piece.slot;
    return leaving.data != nullptr && piece.comes_last(reverse) ? piece.sequence.index : -1;
  }
};

/// A kernel that scans, and how many of its blocks a multiprocessor holds.
struct Scanner {
  void (*run)(const Scan& scan, const ScanPlan& plan, Queue& queue);
  int blocks_per_multiprocessor;
};

/// Token by token, for any dtype, dims and GPU.
void scan_by_recurrence(const Scan& scan, const ScanPlan& plan, Queue& queue);

/// Replaces the summaries in `plan.leaving` with the state that enters each piece.
void carry_states(const ScanPlan& plan, const States& first, int dim, int v_dim, Queue& queue);

/// The gradients of the gates need pieces of at most this length.
inline constexpr int kLongestGatePiece = 512;

/// `entering` is the state before each piece, and `leaving` the gradient of the state after it.
void compute_gate_gradients(const LinearProblem& problem, const LinearBackwardArrays& arrays,
                            const Pieces& pieces, const OptionalTensor& entering,
                            const OptionalTensor& leaving, Queue& queue);

void step(const LinearStepProblem& problem, const TensorView& out, Queue& queue);

}  // namespace attnkit::gpu::linear
