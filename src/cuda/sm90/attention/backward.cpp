#include "cuda/softmax/backward.h"

#include <utility>

#include "cuda/ops/arrays.h"
#include "cuda/sm90/short/kernels.h"

namespace attnkit::gpu::sm90 {
namespace {

class BackwardCall {
 public:
  BackwardCall(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue)
      : problem_(with_readable_inputs(problem, queue)),
        given_(arrays),
        arrays_(arrays),
        queue_(queue) {
    const bool tiles_only = limit_ == 0, slabs_only = limit_ > 0 && !packed_;
    heads_per_work_ = slabs_only ? problem.heads() / problem.kv_heads()
                                 : heads_per_key_tile(problem, queue.info());
    part_bits_ = tiles_only ? query_part_bits(problem, tuning_, queue.info()) : 0;
    sequences_ =
        prepare_gradients(problem, arrays_, problem.heads() / heads_per_work_ << part_bits_, queue);
    arrays_.out = readable(arrays.out, queue);
    arrays_.d_out = readable(arrays.d_out, queue);
  }

  void run() {
    if (limit_ > 0) run_short();
    if (limit_ == 0 || packed_) run_tiled();
    finish_gradients(problem_, given_, arrays_, statistics_, queue_);
  }

 private:
  [[nodiscard]] TileShape shape_of(Axis kept) const {
    return kept == Axis::kKeys ? TileShape{tuning_.passing_rows, tuning_.kept_rows(kept), true}
                               : TileShape{tuning_.kept_rows(kept), tuning_.passing_rows};
  }

  Workload workload_for(TileShape shape) {
    Workload workload = make_workload(problem_, sequences_, shape, queue_);
    workload.modifiers.unit = unit_of(problem_);
    return workload;
  }

  /// `table` has every sequence. This goes first, as dk may overwrite k.
  void serve_modifiers(const Workload& workload, const StatisticsTable& table) {
    statistics_ = table;
    if (arrays_.d_bias) bias_gradient(problem_, workload, table, arrays_, queue_);
  }

  void run_short() {
    Workload workload = workload_for({});
    if (arrays_.d_bias || arrays_.d_sinks) {
      StatisticsTable table = allocate_statistics(problem_, 64, /*logits=*/false, queue_);
      table.unit = workload.modifiers.unit;
      compute_statistics(table, workload, arrays_, {}, queue_);
      serve_modifiers(workload, table);
    }
    workload.heads_per_work = heads_per_work_;
    short_backward(problem_, workload, arrays_, limit_, queue_);
    sequences_.short_limit = limit_;
  }

  [[nodiscard]] TileSlots query_slots(int rows) const {
    if (limit_ == 0 || !problem_.packing) {
      return TileSlots::of(sequences_.count, packed_, Axis::kQueries, problem_.q_len(), rows);
    }
    const TensorView &of_q = problem_.packing->cu_seqlens_q, &of_k = problem_.packing->cu_seqlens_k;
    const bool square = of_q.dtype == of_k.dtype && starts_rows_of(of_q, of_k);
    return TileSlots::of_long(sequences_, Axis::kQueries, rows, square ? 2 * limit_ : limit_);
  }

  void run_tiled() {
    BackwardParams params{};
    params.dq = Rows::of(arrays_.dq), params.dk = Rows::of(arrays_.dk),
    params.dv = Rows::of(arrays_.dv);
    params.bias = bias_map(problem_, tuning_.passing_rows, queue_);

    // One allocation, as each costs host time.
    const TileSlots slots = query_slots(tuning_.passing_rows), slabs = query_slots(kSlabRows);
    const std::int64_t heads = problem_.heads(), tiles = slots.count * heads;
    const std::int64_t sums =
        tuning_.fused ? slabs.count * heads * kSlabRows * kernel_dims(problem_).qk : 0;
    const std::int64_t statistics = StatisticsTable::floats_for(slots, problem_.heads());
    constexpr int kFloatsOfASum = sizeof(TileSum) / sizeof(float);
    auto* memory = queue_.scratch<float>(sums + statistics + tiles * kFloatsOfASum + 1);
    float* const tile_sums = memory + sums + statistics;
    const Clearing clearing{tile_sums, kFloatsOfASum,
                            reinterpret_cast<int*>(tile_sums + tiles * kFloatsOfASum)};
    params.statistics = {memory + sums, slots, /*natural_lse=*/false, unit_of(problem_)};
    if (tuning_.fused) {
      params.query_sums = {memory, slabs, reinterpret_cast<TileSum*>(tile_sums),
                           problem_.deterministic};
    }

    Axis planned_for = tuning_.fused ? Axis::kKeys : Axis::kQueries;
    params.workload = workload_for(shape_of(planned_for));
    compute_statistics(params.statistics, params.workload, arrays_, clearing, queue_);
    if (limit_ == 0) serve_modifiers(params.workload, params.statistics);

    const auto plan = [&](Axis kept) -> const BackwardParams& {
      if (std::exchange(planned_for, kept) != kept) {
        params.workload.mask = plan_tiles(problem_, sequences_, shape_of(kept), queue_);
      }
      keep(kept, params);
      schedule_workload(params.workload, problem_,
                        {.kept = kept,
                         .kept_rows = tuning_.kept_rows(kept),
                         .ordered_sums = params.query_sums.ordered,
                         .zeroed_counter = clearing.counter},
                        queue_);
      params.query_sums.rounding_lag = rounding_lag(problem_, params.workload, queue_.info());
      return params;
    };
    kernels_for(problem_).backward(features_of(problem_), std::cref(plan), queue_);
  }

  /// Queries are kept before keys, if at all.
  void keep(Axis kept, BackwardParams& params) const {
    const bool keys = kept == Axis::kKeys;
    const int passing_rows = tuning_.passing_rows;
    params.kept_qk =
        make_tensor_map(keys ? problem_.k : problem_.q, packed_, tuning_.kept_rows(kept));
    params.kept_vo =
        make_tensor_map(keys ? problem_.v : arrays_.d_out, packed_, tuning_.kept_rows(kept));
    params.passing_qk = make_tensor_map(keys ? problem_.q : problem_.k, packed_, passing_rows);
    params.passing_vo = make_tensor_map(keys ? arrays_.d_out : problem_.v, packed_, passing_rows);
    if (!keys) return;
    Workload& workload = params.workload;
    workload.heads_per_work = heads_per_work_;
    workload.heads_per_round = passes_in_step(problem_) ? heads_per_work_ : 1;
    workload.part_bits = part_bits_;
    workload.part_rows = round_up(ceil_div(problem_.q_len(), 1 << part_bits_), passing_rows);
  }

  AttentionProblem problem_;
  const BackwardArrays& given_;
  BackwardArrays arrays_;  // those that the kernels use
  Queue& queue_;
  bool packed_ = problem_.packing.has_value();
  BackwardTuning tuning_ = backward_tuning(kernel_dims(problem_), variant_for(problem_));
  int limit_ = short_limit(problem_, /*backward=*/true), heads_per_work_ = 1, part_bits_ = 0;
  SequenceTable sequences_;
  StatisticsTable statistics_;  // for the sinks' gradient
};

}  // namespace

void backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue) {
  BackwardCall(problem, arrays, queue).run();
}

}  // namespace attnkit::gpu::sm90
