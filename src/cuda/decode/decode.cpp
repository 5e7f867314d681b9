#include "cuda/decode/decode.h"

#include <algorithm>

#include "attnkit/error.h"
#include "cuda/ops/arrays.h"
#include "cuda/ops/packing.h"
#include "cuda/schedule/workload.h"

namespace attnkit::gpu {
namespace {

DecodeSchedule schedule_of(const DecodePlanning& planning, const AttentionProblem& problem,
                           const SequenceTable& queries) {
  if (std::int64_t{problem.q_len()} * problem.heads() > kMaxLength) {
    throw Unsupported("the GPU decodes at most 2^29 query tokens times heads at once");
  }
  DecodeSchedule schedule;
  schedule.queries = queries;
  schedule.band = problem.band;
  const int kv_heads = std::max(problem.kv_heads(), planning.dealt_kv_heads);
  schedule.kv_heads = kv_heads;
  schedule.group = problem.heads() / kv_heads;
  schedule.most_tokens = planning.most_tokens;
  schedule.form_teams(planning.blocks);
  return schedule;
}

/// One block merges a unit inside the launch, which is the sooner done unless its parts are large.
bool merges_inside(const DecodePlanning& planning, const DecodeSchedule& schedule, int tokens,
                   int width) {
  constexpr int kMostFloats = 18 * 1024;
  return planning.can_merge && schedule.fixed_parts == 0 &&
         std::int64_t{schedule.teams} * tokens * schedule.group * width <= kMostFloats;
}

PartialResults allocate_partials(const DecodePlanning& planning, const AttentionProblem& problem,
                                 const DecodeSchedule& schedule, Queue& queue) {
  const int tokens = schedule.fixed_parts > 0
                         ? std::min(problem.q_len(), int{DecodeSchedule::kMaxFixedTokens})
                         : problem.q_len();
  const std::optional<PrefillSchedule>& prefill = planning.prefill;
  PartialResults partials;
  if (prefill) partials.used_slots = &prefill->plan->used_slots;
  partials.slots = prefill ? prefill->slots : static_cast<int>(schedule.slots());
  partials.rows =
      std::clamp(tokens * schedule.group, 1, prefill ? int{prefill->unit_rows} : kUnitRows);
  partials.width = round_up(problem.v_dim(), 64);
  partials.runs_per_row = partials.width / 8;
  // One allocation, as each costs host time.
  const std::int64_t lses = round_up(std::int64_t{partials.slots} * partials.rows, 4);
  const std::int64_t outs = lses * partials.width;
  const std::int64_t records = prefill ? prefill->slots : schedule.records();
  const std::int64_t floats_per_record = sizeof(UnitParts) / sizeof(float);
  partials.out = queue.scratch<float>(outs + 2 * lses + records * floats_per_record);
  partials.lse = reinterpret_cast<LseTerms<float>*>(partials.out + outs);
  partials.records = reinterpret_cast<UnitParts*>(partials.out + outs + 2 * lses);
  if (merges_inside(planning, schedule, problem.mean_q_len(), partials.width)) {
    partials.arrivals = queue.counters(schedule.blocks());
  }
  return partials;
}

/// Second legs that find nothing to do cost a short step microseconds. The host knows only a bound
/// on a cache's lengths, so it also wants enough units to make the step long.
bool may_pay_to_relay(const DecodeSchedule& schedule) {
  const SequenceTable& queries = schedule.queries;
  const int rows = queries.extent.q_len * schedule.group;
  const double units = schedule.kv_heads * (queries.packed != nullptr
                                                ? 1.0 * max_of(queries.count, rows / kUnitRows)
                                                : 1.0 * queries.count * ceil_div(rows, kUnitRows));
  const double each = units / schedule.blocks();
  return (schedule.cache.lengths.data == nullptr || each >= 0.5) &&
         each * ceil_div(schedule.most_keys(), kDecodeKeys) >= LegOfShare::kFewestTiles;
}

Relay relay_for(const DecodePlanning& planning, const DecodeSchedule& schedule, Queue& queue) {
  Relay relay{.runs = schedule.blocks()};
  if (!planning.can_relay || !may_pay_to_relay(schedule)) return relay;
  // The last shares stay whole. Their second legs would start only as all else ends, and the start
  // and end of a leg take as long as ten tiles.
  relay.cut_runs = schedule.blocks() * 7 / 8 / Relay::kBundle * Relay::kBundle;
  relay.flags = queue.counters(relay.cut_runs + 1);
  const int rows = schedule.queries.extent.q_len * schedule.group;
  relay.baton_size =
      sizeof(DecodeBaton) / sizeof(float) - std::max(kUnitRows - rows, 0) * DecodeBaton::kColumns;
  relay.batons = queue.scratch<float>(std::int64_t{relay.cut_runs} * relay.baton_size);
  return relay;
}

TensorView input_for(const DecodePlanning& planning, const TensorView& input, Queue& queue) {
  return planning.any_layout ? input : readable(input, queue);
}

TensorView output_for(const DecodePlanning& planning, const TensorView& out, Queue& queue) {
  return planning.any_layout && out.strides[3] == 1 ? out : writable(out, queue);
}

/// Everything but the cache.
DecodeParams params_of(const DecodePlanning& planning, const AttentionProblem& problem,
                       const DecodeSchedule& schedule, const ForwardArrays& arrays,
                       const TensorView& out, Queue& queue) {
  DecodeParams params;
  params.q = Rows::of(input_for(planning, problem.q, queue));
  params.out = Rows::of(out);
  params.results = RowResults::of(arrays);
  params.sinks = HeadValues::of(problem.sinks);
  params.modifiers = modifiers_of(problem, queue);
  params.partials = allocate_partials(planning, problem, schedule, queue);
  params.schedule = schedule;
  params.relay = relay_for(planning, schedule, queue);
  params.mask = mask_program_for(problem, queue);
  params.mask_varies_by_head = params.mask.varies_by_head();
  if (!planning.prefill) {
    params.schedule.listing =
        allocate_listing(params, problem.kv_heads(), schedule.most_keys(), queue);
  }
  return params;
}

void launch(const DecodePlanning& planning, const AttentionProblem& problem, DecodeParams& params,
            const TensorView& k, const TensorView& v, Queue& queue) {
  params.k = Rows::of(k);
  params.v = Rows::of(v);
  if (params.schedule.listing.sizes != nullptr) list_visible_tiles(params, queue);
  planning.launch(params, k, v);
  if (params.partials.arrivals == nullptr) {
    merge_parts(params, problem.q.dtype, planning.leaves_room, queue);
  }
}

}  // namespace

SequenceTable prepare_queries(AttentionProblem problem, const ForwardArrays& arrays,
                              const TensorView& out, Queue& queue) {
  if (problem.packing) {
    problem.k = problem.q;
    problem.packing->max_k_len = kMaxLength;
  }
  return prepare_forward(problem, arrays, out, queue);
}

void decode_with(DecodePlanner planner, const AttentionProblem& problem,
                 const ForwardArrays& arrays, Queue& queue) {
  const DecodePlanning planning = planner(problem, queue);
  const TensorView out = output_for(planning, arrays.out, queue);
  DecodeSchedule schedule = schedule_of(planning, problem, prepare_sequences(problem, {}, queue));
  schedule.page_size = schedule.cache.page_size = problem.k_len();
  DecodeParams params = params_of(planning, problem, schedule, arrays, out, queue);
  launch(planning, problem, params, input_for(planning, problem.k, queue),
         input_for(planning, problem.v, queue), queue);
  deliver(arrays.out, out, queue);
}

void decode_with(DecodePlanner planner, const CacheProblem& problem, const ForwardArrays& arrays,
                 Queue& queue) {
  const AttentionProblem& attention = problem.attention;
  const KvCache& cache = problem.cache;
  DecodePlanning planning = planner(attention, queue);
  if (cache.block_table) planning.blocks = std::max(planning.blocks, planning.blocks_for_pages);
  const TensorView out = output_for(planning, arrays.out, queue);

  const SequenceTable queries = prepare_queries(attention, arrays, out, queue);

  if (queries.count > 0) {
    DecodeSchedule schedule = schedule_of(planning, attention, queries);
    schedule.cache = CacheIndex::of(problem);
    schedule.page_size = schedule.cache.page_size;
    if (problem.batch_invariant) {
      schedule.fixed_parts =
          std::clamp(ceil_div(problem.max_k_len, DecodeSchedule::kMinFixedTiles * kDecodeKeys), 1,
                     int{DecodeSchedule::kMaxFixedParts});
    }
    // All memory is in hand before the cache changes.
    DecodeParams params = params_of(planning, attention, schedule, arrays, out, queue);
    params.k_scale = HeadScale::of(cache.k_scale);
    params.v_scale = HeadScale::of(cache.v_scale);
    const TensorView k = planning.any_layout ? cache.k : writable(cache.k, queue);
    const TensorView v = planning.any_layout ? cache.v : writable(cache.v, queue);

    // When all rows of a sequence see the same keys, a missing page makes them NaN by itself.
    const bool rows_differ = attention.q_len() > 1 || params.mask_varies_by_head;
    if (problem.new_k || (cache.block_table && rows_differ)) {
      params.schedule.faulty = check_and_append(problem, params, queue);
    }
    deliver(k, cache.k, queue);
    deliver(v, cache.v, queue);
    launch(planning, attention, params, k, v, queue);
  }
  deliver(arrays.out, out, queue);
}

}  // namespace attnkit::gpu
