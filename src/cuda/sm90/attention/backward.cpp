#include "cuda/softmax/backward.h"
#include "cuda/ops/arrays.h"
#include "cuda/ops/packing.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {

/// A block sums dk and dv over all the query heads of a GQA group in its registers, unless that
/// would leave too little work to go round, or their queries would outgrow L2. Under a window or a
/// mask they always would, as blocks do not pass over the queries in step.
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

void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue) {
  const Features features = features_of(problem);
  const BackwardTuning tuning = backward_tuning(kernel_dim(problem), features);
  const bool packed = problem.packing.has_value(), modified = features == Features::kModified;
  const auto shape_of = [&](Axis kept) {
    return kept == Axis::kKeys ? TileShape{tuning.passing_rows, kBackwardKeptRows, true}
                               : TileShape{kBackwardKeptRows, tuning.passing_rows};
  };
  Axis planned_for = kept_axis(tuning.passes[0]);

  const int heads_per_work = heads_per_key_tile(problem, queue.info());
  BackwardArrays used = arrays;
  const SequenceTable sequences =
      prepare_gradients(problem, used, problem.heads() / heads_per_work, queue);

  BackwardParams params{};
  params.dq = Rows::of(used.dq), params.dk = Rows::of(used.dk), params.dv = Rows::of(used.dv);
  if (arrays.d_bias) used.d_bias = zeroed_bias_sums(problem, *arrays.d_bias, queue);

  const TileSlots slots =
      TileSlots::of(sequences.count, packed, Axis::kQueries, problem.q_len(), tuning.passing_rows);
  const std::int64_t tiles = std::int64_t{slots.count} * problem.heads();
  // One allocation, as each costs host time.
  const std::int64_t rows = tiles * tuning.passing_rows;
  const std::int64_t sums = tuning.fused() ? rows * kernel_dim(problem) : 0;
  const std::int64_t statistics = StatisticsTable::floats_for(slots, problem.heads());
  auto* memory = queue.scratch<float>(sums + statistics + tiles + 1);
  params.statistics = {memory + sums, slots, modified,
                       modified ? 1.0F : static_cast<float>(problem.scale)};
  const Clearing clearing{.counters = reinterpret_cast<int*>(memory + sums + statistics)};
  if (tuning.fused()) params.query_sums = {memory, clearing.counters, problem.deterministic};

  used.out = readable(arrays.out, queue);
  used.d_out = readable(arrays.d_out, queue);
  params.workload = make_workload(problem, sequences, shape_of(planned_for), queue);
  params.workload.modifiers.d_bias = ScoreArray::of(used.d_bias);
  compute_statistics(params.statistics, params.workload, used, clearing, queue);

  const TensorView q = readable(problem.q, queue), k = readable(problem.k, queue);
  const TensorView v = readable(problem.v, queue);
  const auto plan = [&](Pass pass) -> const BackwardParams& {
    const bool keeps_keys = kept_axis(pass) == Axis::kKeys;
    if (kept_axis(pass) != planned_for) {
      planned_for = kept_axis(pass);
      params.workload.mask = plan_tiles(problem, sequences, shape_of(planned_for), queue);
    }
    params.kept_qk = make_tensor_map(keeps_keys ? k : q, packed, kBackwardKeptRows);
    params.kept_vo = make_tensor_map(keeps_keys ? v : used.d_out, packed, kBackwardKeptRows);
    params.passing_qk = make_tensor_map(keeps_keys ? q : k, packed, tuning.passing_rows);
    params.passing_vo = make_tensor_map(keeps_keys ? used.d_out : v, packed, tuning.passing_rows);
    params.workload.heads_per_work = keeps_keys ? heads_per_work : 1;
    schedule_workload(params.workload, problem,
                      {.kept = kept_axis(pass),
                       .kept_rows = kBackwardKeptRows,
                       .ordered_sums = params.query_sums.ordered,
                       .zeroed_counter = clearing.counters + tiles},
                      queue);
    return params;
  };
  kernels_for(problem).backward(std::cref(plan), queue);
  finish_gradients(problem, arrays, used, params.statistics, queue);
}

}  // namespace attnkit::gpu::sm90
