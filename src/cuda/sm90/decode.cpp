#include <algorithm>
#include <limits>

#include "attnkit/error.h"
#include "cuda/common/arrays.h"
#include "cuda/common/packing.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

bool is_fp8(const TensorView& array) { return array.dtype == DType::kFloat8E4M3; }

DecodeSchedule schedule_of(const AttentionProblem& problem, const SequenceTable& queries, bool fp8,
                           const DeviceInfo& device) {
  const int blocks =
      device.multiprocessors * decode_tuning(problem.qk_dim(), fp8).blocks_per_multiprocessor;
  DecodeSchedule schedule;
  schedule.queries = queries;
  schedule.band = problem.band;
  schedule.kv_heads = problem.kv_heads();
  schedule.group = problem.heads() / problem.kv_heads();
  schedule.team_size = team_size_for(problem.kv_heads(), blocks);
  schedule.teams = blocks / schedule.team_size;
  if (std::int64_t{problem.q_len()} * problem.heads() > kMaxLength) {
    throw Unsupported("the GPU decodes at most 2^29 query tokens times heads at once");
  }
  return schedule;
}

/// Everything but the cache.
DecodeParams params_of(const AttentionProblem& problem, const DecodeSchedule& schedule,
                       const ForwardArrays& arrays, Queue& queue) {
  DecodeParams params;
  params.q = Rows::of(readable(problem.q, queue));
  params.out = Rows::of(arrays.out);
  params.lse = Rows::of(arrays.lse);
  params.sinks = HeadValues::of(problem.sinks);
  params.modifiers = modifiers_of(problem, queue);
  params.schedule = schedule;
  params.mask = mask_program_for(problem, queue);
  return params;
}

PartialResults allocate_partials(const AttentionProblem& problem, const DecodeSchedule& schedule,
                                 Queue& queue) {
  const int tokens = schedule.fixed_parts > 0
                         ? std::min(problem.q_len(), int{DecodeSchedule::kMaxFixedTokens})
                         : problem.q_len();
  const int rows = std::clamp(tokens * schedule.group, 1, kUnitRows);
  // One allocation, as each costs host time.
  const std::int64_t lses = round_up(schedule.slots() * rows, 4), outs = lses * problem.v_dim();
  const std::int64_t floats_per_record = sizeof(UnitParts) / sizeof(float);
  auto* memory = queue.scratch<float>(outs + lses + schedule.records() * floats_per_record);
  return {memory, memory + outs, rows, reinterpret_cast<UnitParts*>(memory + outs + lses)};
}

void launch(const AttentionProblem& problem, DecodeParams& params, const TensorView& k,
            const TensorView& v, Queue& queue) {
  params.k = Rows::of(k);
  params.v = Rows::of(v);
  kernels_for(problem).decode(is_fp8(k), params, queue);
  merge_parts(params, problem.q.dtype, problem.v_dim(), queue);
}

}  // namespace

bool has_few_queries(const AttentionProblem& problem) {
  constexpr int kMostQueries = 64, kFewestKeys = 256;
  return problem.q_len() <= kMostQueries && problem.k_len() >= kFewestKeys && !problem.packing &&
         !problem.bias && problem.dropout.probability == 0.0;
}

void forward_few_queries(const AttentionProblem& problem, const ForwardArrays& arrays,
                         Queue& queue) {
  const TensorView out = writable(arrays.out, queue);
  DecodeSchedule schedule =
      schedule_of(problem, prepare_sequences(problem, {}, queue), false, queue.info());
  schedule.cache.page_size = problem.k_len();
  DecodeParams params = params_of(problem, schedule, {out, arrays.lse}, queue);
  params.partials = allocate_partials(problem, schedule, queue);
  launch(problem, params, readable(problem.k, queue), readable(problem.v, queue), queue);
  deliver(arrays.out, out, queue);
}

void decode(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  const AttentionProblem& attention = problem.attention;
  const KvCache& cache = problem.cache;
  const TensorView out = writable(arrays.out, queue);

  // cu_seqlens_q is checked against the queries alone.
  AttentionProblem of_queries = attention;
  if (of_queries.packing) {
    of_queries.k = attention.q;
    of_queries.packing->max_k_len = kMaxLength;
  }
  const float no_lse = -std::numeric_limits<float>::infinity();
  const SequenceTable queries =
      prepare_sequences(of_queries, {{out}, {arrays.lse, Axis::kQueries, no_lse}}, queue);

  if (queries.count > 0) {
    DecodeSchedule schedule = schedule_of(attention, queries, is_fp8(cache.k), queue.info());
    schedule.cache = CacheIndex::of(problem);
    if (problem.batch_invariant) {
      schedule.fixed_parts =
          std::clamp(ceil_div(problem.max_k_len, DecodeSchedule::kMinFixedTiles * kDecodeKeys), 1,
                     int{DecodeSchedule::kMaxFixedParts});
    }
    DecodeParams params = params_of(attention, schedule, {out, arrays.lse}, queue);
    params.k_scale = HeadScale::of(cache.k_scale);
    params.v_scale = HeadScale::of(cache.v_scale);
    // All memory is in hand before the cache changes.
    params.partials = allocate_partials(attention, schedule, queue);
    const TensorView k = writable(cache.k, queue), v = writable(cache.v, queue);

    // When all rows of a sequence see the same keys, a missing page makes them NaN by itself.
    const bool rows_differ = attention.q_len() > 1 || !attention.mask.empty();
    if (problem.new_k || (cache.block_table && rows_differ)) {
      params.schedule.faulty = check_and_append(problem, params, queue);
    }
    deliver(k, cache.k, queue);
    deliver(v, cache.v, queue);
    launch(attention, params, k, v, queue);
  }
  deliver(arrays.out, out, queue);
}

}  // namespace attnkit::gpu::sm90
