#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {
namespace {

PrefillSchedule schedule_for(const AttentionProblem& problem, Queue& queue) {
  const ForwardTuning tuning = prefill_tuning(problem);
  return prefill_schedule(problem, queue.info().multiprocessors, {tuning.queries(), tuning.keys},
                          queue);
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
  const PrefillSchedule schedule = schedule_for(problem, queue);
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
  schedule.slots = 0;  // no unit is cut
  schedule.fewest_tokens = planning.most_tokens + 1;
  planning.launch = [&, schedule, decode = planning.launch](
                        const DecodeParams& params, const TensorView& k, const TensorView& v) {
    decode(params, k, v);
    launch(problem, schedule, params, k, v, queue);
  };
  return planning;
}

}  // namespace attnkit::gpu::sm90
