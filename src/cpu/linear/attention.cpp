// The forward and backward passes of linear attention, as scans over pieces.
#include "cpu/instruction_set.h"
#include "cpu/linear/gate_gradient.h"
#include "cpu/linear/scanner.h"
#include "cpu/operations.h"
#include "cpu/workers.h"

namespace attnkit::cpu {
namespace linear {
namespace {

double multiply_adds_of(const AttentionProblem& problem) {
  const double dim = problem.qk_dim(), v_dim = problem.v_dim();
  const double tokens = static_cast<double>(problem.batch()) * problem.q_len();
  // Loading and storing a state takes about as long as a chunk.
  const double steps = tokens + static_cast<double>(problem.sequences()) * kChunkTokens;
  return steps * problem.heads() * (2 * dim * v_dim + kChunkTokens * (dim + v_dim));
}

/// The scans of one call, which all cut the sequences alike.
template <class T>
class Scans {
 public:
  Scans(const LinearProblem& problem, int count, const Context& context)
      : problem_(problem),
        kernels_(chosen_kernels<T>()),
        workers_(context, count * multiply_adds_of(problem.attention)),
        pieces_(problem.attention, workers_.count()),
        scanners_(team_of<Scanner<T>>()) {}

  [[nodiscard]] const TileKernels<T>& kernels() const { return kernels_; }
  [[nodiscard]] const Pieces& pieces() const { return pieces_; }

  template <class Member, class... Arguments>
  [[nodiscard]] std::vector<Member> team_of(const Arguments&... arguments) const {
    return workers_.make_team<Member>(pieces_.count(), problem_, kernels_, arguments...);
  }

  /// For each slot, the state that enters its piece, unless that comes first in its sequence.
  TemporaryArray carried_states(const Scan& scan) {
    const std::int64_t dim = scan.k.shape[3], v_dim = scan.v.shape[3];
    TemporaryArray carried(
        TensorView::contiguous(nullptr, kDTypeOf<T>, {pieces_.slots, 1, dim, v_dim}), kDTypeOf<T>);
    const int step = scan.reverse ? -1 : 1;
    std::vector<T> kept(pieces_.slots);
    workers_.for_each(pieces_.slots, [&](int worker, std::int64_t slot) {
      const FlushSubnormals flush;
      const Piece& piece = pieces_.all[slot];
      if (piece.comes_last(scan.reverse)) return;
      const OptionalTensor first =
          piece.comes_first(scan.reverse) ? entering(scan, piece, carried.view()) : std::nullopt;
      scanners_[worker].summarise(scan, piece, first, state_in(carried.view(), slot + step, 0));
      kept[slot] = static_cast<T>(kept_through(problem_, piece));
    });
    workers_.for_each(pieces_.slots > 0 ? dim : 0, [&](int /*worker*/, std::int64_t row) {
      const FlushSubnormals flush;
      for (int rank = 0; rank < pieces_.slots; ++rank) {
        const int slot = scan.reverse ? pieces_.slots - 1 - rank : rank;
        const Piece& piece = pieces_.all[slot];
        if (piece.comes_first(scan.reverse) || piece.comes_last(scan.reverse)) continue;
        const T* from = static_cast<T*>(carried.view().data) + (slot * dim + row) * v_dim;
        T* to = static_cast<T*>(carried.view().data) + ((slot + step) * dim + row) * v_dim;
        for (std::int64_t at = 0; at < v_dim; ++at) to[at] += kept[slot] * from[at];
      }
    });
    return carried;
  }

  /// Calls `visit(worker, number, piece)` in parallel.
  template <class Visit>
  void for_each_piece(Visit visit) const {
    workers_.for_each(pieces_.count(), [&](int worker, std::int64_t number) {
      const FlushSubnormals flush;
      visit(worker, number, pieces_.all[number]);
    });
  }

  void run(int worker, const Scan& scan, const Piece& piece, const OptionalTensor& carried,
           const Probes<T>& probes = {}) {
    const OptionalTensor leaving = piece.comes_last(scan.reverse)
                                       ? state_in(scan.last_state, piece.sequence.index, piece.head)
                                       : std::nullopt;
    scanners_[worker].run(scan, piece, entering(scan, piece, carried), leaving, probes);
  }

 private:
  static OptionalTensor entering(const Scan& scan, const Piece& piece,
                                 const OptionalTensor& carried) {
    return piece.comes_first(scan.reverse)
               ? state_in(scan.first_state, piece.sequence.index, piece.head)
               : state_in(carried, piece.slot, 0);
  }

  const LinearProblem& problem_;
  const TileKernels<T>& kernels_;
  Workers workers_;
  Pieces pieces_;
  std::vector<Scanner<T>> scanners_;
};

}  // namespace
}  // namespace linear

template <class T>
void linear_forward(const LinearProblem& problem, const LinearArrays& arrays,
                    const Context& context) {
  using namespace linear;
  Scans<T> scans(problem, 1, context);
  const Scan scan = forward_scan(problem, arrays);
  const TemporaryArray carried = scans.carried_states(scan);
  const std::int64_t blocks = ceil_div(problem.attention.q_len(), kBlockTokens);
  scans.for_each_piece([&](int worker, std::int64_t /*number*/, const Piece& piece) {
    const auto keep = [&](int block, const StateTiles<T>& state) {
      const std::int64_t index = piece.batch * blocks + block;
      store_state(scans.kernels(), state, state_in(*arrays.block_states, index, piece.head));
    };
    Probes<T> probes;
    if (arrays.block_states) probes.at_block = std::cref(keep);
    scans.run(worker, scan, piece, carried.view(), probes);
  });
}

template <class T>
void linear_backward(const LinearProblem& problem, const LinearBackwardArrays& arrays,
                     const Context& context) {
  using namespace linear;
  Scans<T> scans(problem, 3, context);
  const Pieces& pieces = scans.pieces();
  const bool trains_gates = arrays.d_slope || arrays.d_log_gate;
  std::vector<GateGradient<T>> gates;
  if (trains_gates) gates = scans.template team_of<GateGradient<T>>(pieces.longest);
  std::vector<double> piece_sums(pieces.count()), head_sums(problem.attention.heads());

  const GradientScans of = gradient_scans(problem, arrays);
  const TemporaryArray states = scans.carried_states(of.dq), d_states = scans.carried_states(of.dv);
  scans.for_each_piece([&](int worker, std::int64_t number, const Piece& piece) {
    GateGradient<T>* gate = trains_gates ? &gates[worker] : nullptr;
    scans.run(worker, of.dq, piece, states.view(), gate ? gate->probes_of_dq(piece) : Probes<T>());
    scans.run(worker, of.dv, piece, d_states.view());
    scans.run(worker, of.dk, piece, transposed(d_states.view()),
              gate ? gate->probes_of_dk() : Probes<T>());
    if (gate) piece_sums[number] = gate->write(piece, arrays.d_log_gate);
  });

  if (!arrays.d_slope) return;
  for (std::int64_t number = 0; number < pieces.count(); ++number) {
    head_sums[pieces.all[number].head] -= piece_sums[number];
  }
  for (int head = 0; head < std::ssize(head_sums); ++head) {
    write_at(*arrays.d_slope, {head}, head_sums[head]);
  }
}

template void linear_forward<float>(const LinearProblem&, const LinearArrays&, const Context&);
template void linear_forward<double>(const LinearProblem&, const LinearArrays&, const Context&);
template void linear_backward<float>(const LinearProblem&, const LinearBackwardArrays&,
                                     const Context&);
template void linear_backward<double>(const LinearProblem&, const LinearBackwardArrays&,
                                      const Context&);

}  // namespace attnkit::cpu
