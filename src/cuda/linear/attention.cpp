#include "cuda/linear/attention.h"

#include <algorithm>
#include <utility>

#include "cuda/ops/arrays.h"
#include "cuda/ops/packing.h"

namespace attnkit::gpu::linear {
namespace {

TensorView reshaped(TensorView like, std::initializer_list<std::int64_t> shape) {
  like.rank = static_cast<int>(shape.size());
  std::ranges::copy(shape, like.shape.begin());
  return like;
}

/// The `count` scans of one call, which all cut the sequences alike.
class Scans {
 public:
  Scans(const Scanner& scanner, const LinearProblem& problem, const SequenceTable& sequences,
        int count, Queue& queue)
      : scanner_(scanner),
        rule_(UpdateRule::of(problem)),
        queue_(queue),
        side_by_side_(scanner.scans_side_by_side ? count : 1) {
    const int dim = problem.attention.qk_dim(), v_dim = problem.attention.v_dim();
    const int own = column_blocks(v_dim);
    const int length =
        piece_length(sequences, problem.v_heads(), resident_blocks(), own,
                     rule_.mixes_rows() ? column_blocks(transition_column(v_dim) + dim) - own : 0,
                     side_by_side_);
    pieces_ = {sequences, Cuts::of(sequences, length), problem.v_heads()};
  }

  [[nodiscard]] const SequenceTable& sequences() const { return pieces_.sequences; }

  /// Also finds the state at each cut, unless it is given.
  ScanPlan plan(const Scan& scan, bool reverse, States first, std::optional<States> at_cuts = {}) {
    ScanPlan plan{.pieces = pieces_,
                  .rule = rule_,
                  .dim = static_cast<int>(scan.k.shape[3]),
                  .v_dim = static_cast<int>(scan.v.shape[3]),
                  .reverse = reverse,
                  .first = first,
                  .side_by_side = side_by_side_};
    share_columns(plan, plan.v_dim, pieces_.count() * side_by_side_);
    plan.at_cuts = at_cuts ? *at_cuts : summarise(scan, plan);
    return plan;
  }

  /// The scans of a call run side by side, so no summary may be made once the first has started.
  void run(const Scan& scan, ScanPlan plan) {
    plan.place = launched_++;
    scanner_.scan(scan, plan, queue_);
  }

 private:
  static constexpr int kFewestColumns = 64;

  static int transition_column(int v_dim) { return round_up(v_dim, kFewestColumns); }

  [[nodiscard]] int column_blocks(int columns) const {
    return ceil_div(columns, scanner_.columns_per_block);
  }

  [[nodiscard]] int resident_blocks() const {
    return queue_.info().multiprocessors * scanner_.blocks_per_multiprocessor;
  }

  /// Blocks take the fewest columns while they all run at once.
  void share_columns(ScanPlan& plan, int columns, std::int64_t pieces) const {
    const bool has_room = pieces * ceil_div(columns, kFewestColumns) <= resident_blocks();
    plan.block_columns = has_room ? kFewestColumns : scanner_.columns_per_block;
    plan.column_blocks = ceil_div(columns, plan.block_columns);
  }

  States summarise(const Scan& scan, ScanPlan plan) {
    const int cuts = pieces_.cuts.count;
    if (cuts == 0) return {};
    int columns = plan.v_dim;
    if (rule_.mixes_rows()) {
      plan.transition_column = transition_column(plan.v_dim);
      columns = plan.transition_column + plan.dim;
    } else {
      plan.summary_decays = queue_.scratch<float>(std::int64_t{cuts} * pieces_.heads);
    }
    const TensorView like = reshaped(scan.k, {cuts, pieces_.heads, columns, plan.dim});
    plan.at_cuts = States::of(queue_.scratch_like(like, DType::kFloat32)).transposed();
    plan.summarises = true;
    plan.side_by_side = 1;
    plan.output = Output::kNone;
    share_columns(plan, columns, std::int64_t{cuts} * pieces_.heads);
    scanner_.scan(scan, plan, queue_);
    carry_states(plan, queue_);
    return plan.at_cuts;
  }

  const Scanner& scanner_;
  UpdateRule rule_;
  Queue& queue_;
  int side_by_side_, launched_ = 0;
  Pieces pieces_;
};

/// Makes arrays fit for a scanner.
struct Aligner {
  const Scanner& scanner;
  Queue& queue;

  [[nodiscard]] TensorView input(const TensorView& array) const {
    return scanner.is_tiled ? readable(array, queue) : array;
  }

  [[nodiscard]] TensorView output(const TensorView& array) const {
    return scanner.is_tiled ? writable(array, queue) : array;
  }

  [[nodiscard]] LinearProblem inputs(LinearProblem problem) const {
    AttentionProblem& of = problem.attention;
    for (TensorView* array : {&of.q, &of.k, &of.v}) *array = input(*array);
    if (!problem.gates_channels()) return problem;
    const TensorView gate = *problem.log_gate;
    if (gate.dtype == DType::kFloat64) {
      problem.log_gate = queue.scratch_like(gate, DType::kFloat32);
      copy_or_sum(*problem.log_gate, gate, queue);
    } else {
      problem.log_gate = readable(gate, queue);
    }
    return problem;
  }
};

/// With only a fixed decay for each head, dq and dk are scans too, of the transposed states.
void backward_in_three_scans(Scans& scans, const LinearProblem& problem,
                             const LinearBackwardArrays& arrays) {
  const AttentionProblem& of = problem.attention;
  const Scan dq{arrays.d_out, of.v, of.k, arrays.dq}, dv{of.q, of.k, arrays.d_out, arrays.dv},
      dk{arrays.d_out, of.v, of.q, arrays.dk};
  const ScanPlan for_dq = scans.plan(dq, false, States::of(problem.state).transposed());
  ScanPlan for_dv = scans.plan(dv, true, States::of(arrays.d_final_state));
  for_dv.last = States::of(arrays.d_state);
  scans.run(dq, for_dq);
  scans.run(dv, for_dv);
  scans.run(dk, scans.plan(dk, true, for_dv.first.transposed(), for_dv.at_cuts.transposed()));
}

/// Gives `plan` snapshots to fill, and returns them as [count, v_dim, heads, dim].
TensorView add_snapshots(ScanPlan& plan, const Scanner& scanner, const TensorView& q,
                         Queue& queue) {
  const SequenceTable& sequences = plan.pieces.sequences;
  Snapshots& snapshots = plan.snapshots;
  snapshots = {.cuts = Cuts::of(sequences, scanner.span),
               .heads = plan.pieces.heads,
               .dim = plan.dim,
               .v_dim = plan.v_dim,
               .of_first_states = plan.first.data != nullptr};
  const std::int64_t count =
      max_of(snapshots.cuts.count + (snapshots.of_first_states ? sequences.count : 0), 1);
  TensorView array = queue.scratch_like(reshaped(q, {count, snapshots.heads, plan.v_dim, plan.dim}),
                                        scanner.is_tiled ? q.dtype : DType::kFloat32);
  snapshots.data = array.data;
  if (array.dtype == DType::kFloat16) {
    StoredUnits& units = plan.units;
    units = {.chunks = Cuts::of(sequences, kChunkTokens),
             .heads = snapshots.heads,
             .slabs = ceil_div(plan.v_dim, StoredUnits::kColumns)};
    units.data = queue.scratch<StoredUnits::OfChunk>(
        (std::int64_t{units.chunks.count} + sequences.count) * units.heads * units.slabs);
  }
  std::swap(array.shape[1], array.shape[2]);
  std::swap(array.strides[1], array.strides[2]);
  return array;
}

/// A scan in each direction, and then all spans side by side.
void backward_by_spans(Scans& scans, const Scanner& scanner, const LinearProblem& problem,
                       const LinearBackwardArrays& arrays, Queue& queue) {
  const AttentionProblem& of = problem.attention;
  const TensorView residuals = problem.beta ? queue.scratch_like(of.v, arrays.dv.dtype) : of.v;
  const Scan forward{of.q, of.k, of.v, residuals, problem.log_gate},
      reverse{of.q, of.k, arrays.d_out, arrays.dv, problem.log_gate};

  ScanPlan forwards = scans.plan(forward, false, States::of(problem.state));
  forwards.output = problem.beta ? Output::kResiduals : Output::kNone;
  const TensorView states = add_snapshots(forwards, scanner, of.q, queue);

  ScanPlan backwards = scans.plan(reverse, true, States::of(arrays.d_final_state));
  backwards.last = States::of(arrays.d_state);
  if (problem.normalize_qk) {
    backwards.inverse_norms = TokenValues::of(queue.scratch_like(
        reshaped(of.q, {of.batch(), of.q_len(), of.heads(), 2}), DType::kFloat32));
  }
  const TensorView d_states = add_snapshots(backwards, scanner, of.q, queue);
  scans.run(forward, forwards);
  scans.run(reverse, backwards);

  if (of.q.elements() == 0) return;
  const auto heads = static_cast<int>(arrays.dq.shape[2]);
  scanner.gradients({of.q, of.k, arrays.d_out, residuals, arrays.dv, states, d_states,
                     problem.log_gate, arrays.dq, arrays.dk, arrays.d_log_gate},
                    {.spans = {scans.sequences(), forwards.snapshots.cuts, heads},
                     .rule = forwards.rule,
                     .dim = forwards.dim,
                     .v_dim = forwards.v_dim,
                     .summed_heads = problem.v_heads() / heads,
                     .states = forwards.snapshots,
                     .d_states = backwards.snapshots,
                     .units = forwards.units,
                     .d_units = backwards.units,
                     .inverse_norms = backwards.inverse_norms,
                     .dv = TokenValues::of(arrays.dv),
                     .d_beta = TokenValues::of(arrays.d_beta),
                     .d_log_gate = TokenValues::of(arrays.d_log_gate)},
                    queue);
}

/// Into how many parts a group's value heads are divided, each with a dq and dk of its own. A large
/// group on few tokens would otherwise leave most of the GPU idle.
int parts_of_group(const Scanner& scanner, const LinearProblem& problem, const DeviceInfo& device) {
  constexpr int kFewestSummed = 8, kWaves = 4;
  const AttentionProblem& of = problem.attention;
  const int group = problem.group();
  if (!scanner.sums_heads) return group;
  const std::int64_t spans =
      std::int64_t{of.batch()} * of.heads() * ceil_div(of.q_len(), scanner.span);
  int parts = 1;
  for (int more = 2; more * kFewestSummed <= group; ++more) {
    if (group % more == 0 && spans * parts < std::int64_t{kWaves} * device.multiprocessors) {
      parts = more;
    }
  }
  return parts;
}

}  // namespace

void forward(const Scanner& scanner, const LinearProblem& given, const LinearArrays& arrays,
             Queue& queue) {
  const Aligner aligner{scanner, queue};
  const LinearProblem problem = aligner.inputs(given);
  const AttentionProblem& of = problem.attention;
  const Scan scan{of.q, of.k, of.v, aligner.output(arrays.out), problem.log_gate};
  const SequenceTable sequences = prepare_sequences(of, {{scan.out}}, queue);
  if (sequences.count > 0) {
    Scans scans(scanner, problem, sequences, 1, queue);
    ScanPlan plan = scans.plan(scan, false, States::of(problem.state));
    plan.last = States::of(arrays.final_state);
    plan.marks = StateMarks::of(problem, arrays);
    plan.marked = States::of(arrays.saved_states);
    if (problem.states_at) fill_unreached_marks(plan, queue);
    scans.run(scan, plan);
  }
  deliver(arrays.out, scan.out, queue);
}

void backward(const Scanner& scanner, const LinearProblem& given,
              const LinearBackwardArrays& wanted, Queue& queue) {
  const Aligner aligner{scanner, queue};
  const LinearProblem problem = aligner.inputs(given);
  const AttentionProblem& of = problem.attention;

  LinearBackwardArrays arrays = wanted;
  arrays.d_out = aligner.input(wanted.d_out);
  // Z and W may leave the range of fp16, and only the tiled kernels store them in units.
  const bool widens = problem.beta && !scanner.is_tiled && of.v.dtype == DType::kFloat16;
  arrays.dv = widens ? queue.scratch_like(wanted.dv, DType::kFloat32) : aligner.output(wanted.dv);
  const int parts = parts_of_group(scanner, problem, queue.info());
  for (TensorView* array : {&arrays.dq, &arrays.dk}) {
    array->shape[2] *= parts;
    *array = parts > 1 ? queue.scratch_like(*array, array->dtype) : aligner.output(*array);
  }
  // d_slope sums fp32 values, and the tiled kernels write no fp64.
  const auto gate_is = [&](DType dtype) {
    return wanted.d_log_gate && wanted.d_log_gate->dtype == dtype;
  };
  if (wanted.d_slope ? !gate_is(DType::kFloat32) : gate_is(DType::kFloat64)) {
    const TensorView tokens = reshaped(of.v, {of.batch(), of.q_len(), problem.v_heads()});
    arrays.d_log_gate = queue.scratch_like(problem.log_gate.value_or(tokens), DType::kFloat32);
  }
  if (arrays.d_log_gate && problem.gates_channels())
    arrays.d_log_gate = aligner.output(*arrays.d_log_gate);
  const SequenceTable sequences = prepare_sequences(
      of, {{arrays.dq}, {arrays.dk}, {arrays.dv}, {arrays.d_log_gate}, {arrays.d_beta}}, queue);

  if (sequences.count > 0) {
    const bool by_spans = problem.beta || problem.gates_channels() || problem.group() > 1 ||
                          arrays.d_log_gate || of.v_dim() > scanner.widest_dim;
    Scans scans(scanner, problem, sequences, by_spans ? 2 : 3, queue);
    if (by_spans) {
      backward_by_spans(scans, scanner, problem, arrays, queue);
    } else {
      backward_in_three_scans(scans, problem, arrays);
    }
  }
  deliver(wanted.dq, arrays.dq, queue);
  deliver(wanted.dk, arrays.dk, queue);
  deliver(wanted.dv, arrays.dv, queue);
  if (wanted.d_log_gate) deliver(*wanted.d_log_gate, *arrays.d_log_gate, queue);
  if (wanted.d_slope) sum_slope_gradient(*wanted.d_slope, *arrays.d_log_gate, queue);
}

}  // namespace attnkit::gpu::linear
