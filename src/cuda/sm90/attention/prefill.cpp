#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {
namespace {

/// It cuts no unit until it is given slots.
PrefillSchedule schedule_for(const AttentionProblem& problem, Queue& queue) {
  PrefillSchedule schedule;
  schedule.blocks = queue.info().multiprocessors;
  schedule.keys = prefill_tuning(problem).keys;
  schedule.unit_rows = prefill_tuning(problem).queries();
  schedule.requests = queue.scratch<PrefillSchedule::Request>(problem.sequences());
  static_assert(sizeof(PrefillSchedule::Plan) <= sizeof(PrefillSchedule::Entry));
  schedule.entries = queue.scratch<PrefillSchedule::Entry>(problem.sequences() + 1);
  schedule.plan = reinterpret_cast<PrefillSchedule::Plan*>(schedule.entries + problem.sequences());
  return schedule;
}

void launch(const AttentionProblem& problem, const PrefillSchedule& schedule,
            const DecodeParams& decode, const TensorView& k, const TensorView& v, Queue& queue) {
  PrefillParams params{
      .modified = is_modified_prefill(problem), .schedule = schedule, .decode = decode};
  params.run_length = run_length_for(decode.schedule.cache, schedule.keys);
  if (params.run_length > 0) {
    params.k = make_tensor_map(k, false, params.run_length);
    params.v = make_tensor_map(v, false, params.run_length);
  }
  plan_prefill_batch(decode.schedule, schedule, queue);
  kernels_for(problem).prefill(params, queue);
}

}  // namespace

DecodePlanning plan_prefill(const AttentionProblem& problem, Queue& queue) {
  PrefillSchedule schedule = schedule_for(problem, queue);
  const std::int64_t rows = std::int64_t{problem.batch()} * problem.q_len() * problem.heads();
  const std::int64_t units = rows / schedule.unit_rows + problem.sequences() * problem.kv_heads();
  const int parts = ceil_div(problem.k_len(), schedule.keys * PrefillSchedule::kShortestPart);
  schedule.slots =
      static_cast<int>(min_of<std::int64_t>(parts > 1 ? round_up(units * parts, 2) : 0,
                                            PrefillSchedule::kSlotsPerBlock * schedule.blocks));
  return {.blocks = schedule.blocks,
          .launch = [&, schedule](
                        const DecodeParams& params, const TensorView& k,
                        const TensorView& v) { launch(problem, schedule, params, k, v, queue); },
          .leaves_room = false,
          .prefill = schedule};
}

DecodePlanning plan_decode_then_prefill(const AttentionProblem& problem, Queue& queue) {
  DecodePlanning planning = plan_decode(problem, queue);
  planning.most_tokens = most_invariant_decoded_tokens(problem);
  PrefillSchedule schedule = schedule_for(problem, queue);
  schedule.fewest_tokens = planning.most_tokens + 1;
  planning.launch = [&, schedule, decode = planning.launch](
                        const DecodeParams& params, const TensorView& k, const TensorView& v) {
    decode(params, k, v);
    launch(problem, schedule, params, k, v, queue);
  };
  return planning;
}

}  // namespace attnkit::gpu::sm90
