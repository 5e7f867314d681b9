// What happens before and after the kernels.
#include "cuda/ops/arrays.h"
#include "cuda/ops/packing.h"
#include "cuda/portable/attention/kernels.h"
#include "cuda/softmax/backward.h"

namespace attnkit::gpu::portable {
namespace {

/// A block sums dk and dv over the query heads of a GQA group in its registers. Where that would
/// leave too few blocks for the GPU, groups are cut into parts that are summed afterwards.
int parts_of_group(const AttentionProblem& problem, const DeviceInfo& device) {
  const BackwardTuning tuning = backward_tuning(problem);
  const int wanted = kFewestWaves * device.multiprocessors * tuning.blocks_per_multiprocessor();
  const std::int64_t blocks =
      std::int64_t{problem.batch()} * problem.kv_heads() * ceil_div(problem.k_len(), tuning.keys());
  const int group = problem.heads() / problem.kv_heads();
  int parts = 1;
  while (parts < group && (group % parts != 0 || blocks * parts < wanted)) ++parts;
  return parts;
}

AttentionProblem with_readable_bias(AttentionProblem problem, Queue& queue) {
  if (stages_bias(problem)) problem.bias = readable(problem.bias.value(), queue);
  return problem;
}

/// To the kernels, `kBias` means that the bias is staged.
void complete(ScoreModifiers& modifiers, const AttentionProblem& problem) {
  modifiers.unit = unit_of(problem);
  if (stages_bias(problem)) modifiers.features = modifiers.features | Features::kBias;
}

}  // namespace

bool stages_bias(const AttentionProblem& problem) {
  if (!problem.bias || !stages_bias(padded_dim(problem))) return false;
  const TensorView& bias = *problem.bias;
  return has_any(features_of(problem), Features::kBias) ||
         (bias.dtype == problem.q.dtype && bias.strides[3] == 1 && has_aligned_rows(bias));
}

void forward(const AttentionProblem& given, const ForwardArrays& arrays, Queue& queue) {
  const AttentionProblem problem = with_readable_bias(given, queue);
  const TensorView out = writable(arrays.out, queue);
  const ForwardTuning tuning = forward_tuning(problem);
  ForwardParams params{
      ForwardParams::of(problem, arrays, out, {tuning.queries(), tuning.keys}, queue),
      Rows::of(problem.q), Rows::of(problem.k), Rows::of(problem.v), Rows::of(out)};
  complete(params.workload.modifiers, problem);
  if (problem.sequences() > 0) launch_forward(problem, params, queue);
  deliver(arrays.out, out, queue);
}

void backward(const AttentionProblem& given, const BackwardArrays& arrays, Queue& queue) {
  const AttentionProblem problem = with_readable_bias(given, queue);
  const int parts = parts_of_group(problem, queue.info());
  BackwardArrays used = arrays;
  used.d_out = readable(arrays.d_out, queue);
  const SequenceTable sequences =
      prepare_gradients(problem, used, problem.kv_heads() * parts, queue);

  const TileSlots slots = TileSlots::of(sequences.count, problem.packing.has_value(),
                                        Axis::kQueries, problem.q_len(), kQueriesPerSlot);
  const std::int64_t rows = std::int64_t{slots.count} * problem.heads() * kQueriesPerSlot;
  const int dim = padded_dim(problem);
  const BackwardTuning tuning = backward_tuning(problem);
  const StatisticsTable statistics{
      queue.scratch<float>(StatisticsTable::floats_for(slots, problem.heads())), slots,
      problem.q.dtype == DType::kFloat32, unit_of(problem)};
  BackwardParams params{
      .q = Rows::of(problem.q),
      .k = Rows::of(problem.k),
      .v = Rows::of(problem.v),
      .d_out = Rows::of(used.d_out),
      .dq = Rows::of(used.dq),
      .dk = Rows::of(used.dk),
      .dv = Rows::of(used.dv),
      .statistics = statistics,
      .query_sums = queue.scratch<float>(rows * dim),
      .turns = problem.deterministic
                   ? queue.zeroed_scratch<int>(1 + rows / kQueriesPerSlot * kTurnsPerSlot)
                   : nullptr,
      .workload = make_workload(problem, sequences, {tuning.queries, tuning.keys(), true}, queue)};
  params.workload.heads_per_work = params.workload.group / parts;
  complete(params.workload.modifiers, problem);

  compute_statistics(params.statistics, params.workload, used,
                     {params.query_sums, kQueriesPerSlot * dim}, queue);
  if (used.d_bias) bias_gradient(problem, params, *used.d_bias, queue);
  launch_backward(problem, params, queue);
  finish_gradients(problem, arrays, used, params.statistics, queue);
}

}  // namespace attnkit::gpu::portable
