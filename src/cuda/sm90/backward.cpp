#include "cuda/common/arrays.h"
#include "cuda/common/gradients.h"
#include "cuda/common/packing.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

/// A block sums dk and dv over all the query heads of a group in its registers, unless that would
/// leave too little work to go round, or their queries would outgrow L2. Under a window or a mask
/// they always would, as blocks do not pass over the queries in step.
int heads_per_key_tile(const AttentionProblem& problem, const DeviceInfo& device) {
  constexpr int kWorksPerBlock = 4;
  if (!problem.mask.empty() || problem.band.low > -problem.k_len()) return 1;
  const int group = problem.heads() / problem.kv_heads(), blocks = device.multiprocessors;
  const std::int64_t heads_in_l2 = device.l2_bytes / 4 / backward_bytes_per_head(problem);
  const std::int64_t works = std::int64_t{problem.batch()} * problem.heads() *
                             ceil_div(problem.k_len(), kBackwardKeptRows);
  auto heads = static_cast<int>(clamp_to<std::int64_t>(heads_in_l2, 1, group));
  while (heads > 1 && (group % heads != 0 || works / heads / blocks < kWorksPerBlock)) {
    --heads;
  }
  return heads;
}

}  // namespace

void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue) {
  if (problem.q.elements() == 0 || problem.sequences() == 0) return clear_gradients(arrays, queue);
  const Features features = features_of(problem);
  const BackwardTuning tuning = backward_tuning(kernel_dim(problem));
  const bool packed = problem.packing.has_value(), natural_lse = features == Features::kModified;

  const int heads_per_work = heads_per_key_tile(problem, queue.info());
  const TensorView dq = writable(arrays.dq, queue);
  const TensorView dk = key_gradient(arrays.dk, problem.heads() / heads_per_work, queue);
  const TensorView dv = key_gradient(arrays.dv, problem.heads() / heads_per_work, queue);
  const SequenceTable sequences =
      prepare_sequences(problem, {{dq}, {dk, Axis::kKeys}, {dv, Axis::kKeys}}, queue);

  BackwardParams params{};
  params.dq = Rows::of(dq), params.dk = Rows::of(dk), params.dv = Rows::of(dv);
  params.workload = make_workload(problem, sequences, queue);
  OptionalTensor d_bias;
  if (arrays.d_bias) d_bias = zeroed_bias_sums(problem, *arrays.d_bias, queue);
  params.workload.modifiers.d_bias = ScoreArray::of(d_bias);

  const TileSlots slots =
      TileSlots::of(sequences.count, packed, Axis::kQueries, problem.q_len(), tuning.passing_rows);
  const std::int64_t tiles = std::int64_t{slots.count} * problem.heads();
  params.statistics = {queue.scratch<float>(tiles * 2 * tuning.passing_rows), slots};
  const Clearing clearing{.counters = queue.scratch<int>(tiles + Clearing::kSpareCounters)};
  if (tuning.fused) {
    const int floats_per_tile = tuning.passing_rows * kernel_dim(problem);
    params.query_sums = {queue.scratch<float>(tiles * floats_per_tile), clearing.counters,
                         problem.deterministic};
  }

  BackwardArrays inputs = arrays;
  inputs.out = readable(arrays.out, queue);
  inputs.d_out = readable(arrays.d_out, queue);
  compute_statistics(params.statistics, sequences, inputs, natural_lse, clearing, queue);

  const TensorView q = readable(problem.q, queue), k = readable(problem.k, queue);
  const TensorView v = readable(problem.v, queue);
  const auto run = [&](Pass pass) {
    const bool keeps_keys = kept_axis(pass) == Axis::kKeys;
    params.kept_qk = make_tensor_map(keeps_keys ? k : q, packed, kBackwardKeptRows);
    params.kept_vo = make_tensor_map(keeps_keys ? v : inputs.d_out, packed, kBackwardKeptRows);
    params.passing_qk = make_tensor_map(keeps_keys ? q : k, packed, tuning.passing_rows);
    params.passing_vo = make_tensor_map(keeps_keys ? inputs.d_out : v, packed, tuning.passing_rows);
    params.workload.heads_per_work = keeps_keys ? heads_per_work : 1;
    schedule_workload(params.workload, problem,
                      {.kept = kept_axis(pass),
                       .kept_rows = kBackwardKeptRows,
                       .takes_turns = params.query_sums.ordered,
                       .zeroed_counter = clearing.counters + tiles + static_cast<int>(pass)},
                      queue);
    kernels_for(problem).backward(pass, params, queue);
  };
  if (tuning.fused) {
    run(Pass::kAll);
  } else {
    for (const Pass pass : {Pass::kQueries, Pass::kKeys, Pass::kValues}) run(pass);
  }

  deliver(arrays.dq, dq, queue);
  deliver(arrays.dk, dk, queue);
  deliver(arrays.dv, dv, queue);
  if (arrays.d_bias && d_bias) deliver(*arrays.d_bias, *d_bias, queue);
  if (arrays.d_sinks && problem.sinks) {
    compute_sink_gradients(params.statistics, natural_lse, *problem.sinks, *arrays.d_sinks, queue);
  }
}

}  // namespace attnkit::gpu::sm90
