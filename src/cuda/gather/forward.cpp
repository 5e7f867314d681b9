#include <climits>

#include "attnkit/error.h"
#include "core/mask/lowering.h"
#include "cuda/gather/gather.h"
#include "cuda/ops/arrays.h"
#include "cuda/ops/packing.h"

namespace attnkit::gpu {
namespace {

/// The lists that are too few for a last wave of works, and the parts that each is cut into.
struct Rest {
  int lists = 0, parts = 1;
};

/// The cut that ends the call soonest.
Rest rest_of(const GatherKernel& kernel, const Lists& lists, std::int64_t keys,
             const DeviceInfo& device) {
  // Starting a work, merging what it leaves, and one more launch each take as long as a few steps.
  constexpr int kStepsForAWork = 4, kStepsForALaunch = 4, kMostParts = 64;
  const int at_once = device.multiprocessors * kernel.works_per_multiprocessor;
  Rest rest{ceil_div(lists.works() % at_once, int{lists.works_per_part})};
  const int works = rest.lists * lists.works_per_part;
  const int launches = rest.lists < lists.range.size() ? 2 : 1;
  const std::int64_t steps = ceil_div(keys, kKeysPerStep);
  const auto time_of = [&](int parts) {
    return ceil_div(works * parts, at_once) * (ceil_div(steps, parts) + kStepsForAWork) +
           (parts > 1 ? launches * kStepsForALaunch : 0);
  };
  for (int parts = 2; parts <= kMostParts && works * parts <= 4 * at_once; ++parts) {
    if (time_of(parts) < time_of(rest.parts)) rest.parts = parts;
  }
  return rest.parts > 1 ? rest : Rest{};
}

/// Finds the rest, and gives it memory for its parts.
Rest split(const GatherKernel& kernel, const AttentionProblem& problem, const SelectionSizes& sizes,
           GatherParams& params, Queue& queue) {
  const Lists& lists = params.lists;
  if (lists.token_shift > 0) return {};
  const std::int64_t keys =
      problem.selects() ? sizes.keys + sizes.keys_in_windows : problem.k_len();
  const Rest rest = rest_of(kernel, lists, keys, queue.info());
  if (rest.lists == 0) return rest;
  PartialResults& partials = params.partials;
  partials.slots = rest.lists * rest.parts;
  partials.rows = lists.heads_per_list;
  partials.width = round_up(problem.v_dim(), 64);
  partials.runs_per_row = partials.width / 8;
  const std::int64_t rows = std::int64_t{partials.slots} * partials.rows;
  partials.out = queue.scratch<float>(rows * (partials.width + 2));
  partials.lse = reinterpret_cast<LseTerms<float>*>(partials.out + rows * partials.width);
  return rest;
}

GatherParams forward_params(const GatherKernel& kernel, AttentionProblem problem,
                            const SelectionSizes& sizes, const SequenceTable& sequences,
                            const ForwardArrays& arrays, const TensorView& out, Queue& queue) {
  problem.q = readable(problem.q, queue);
  GatherParams params = gather_params(kernel.step.rows, problem, sizes, sequences, queue);
  params.out = Rows::of(out);
  params.results = RowResults::of(arrays);
  params.terms = TermRows::of(arrays.lse, arrays.lse_terms, out.dtype);
  params.sinks = HeadValues::of(problem.sinks);
  params.only_if = arrays.only_if;
  return params;
}

void launch(const GatherKernel& kernel, GatherParams& params, Rest rest, DType dtype,
            const TensorView& k, const TensorView& v, Queue& queue) {
  params.k = Rows::of(k), params.k_step = k.strides[3];
  params.v = Rows::of(v), params.v_step = v.strides[3];
  Lists& lists = params.lists;
  const int whole = lists.range.end -= rest.lists;
  if (whole > 0) kernel.forward(params, dtype, k, v, queue);
  if (rest.lists == 0) return;
  lists.range = {whole, whole + rest.lists};
  lists.parts = rest.parts;
  kernel.forward(params, dtype, k, v, queue);
  merge_lists(params, dtype, queue);
}

}  // namespace

void gather_forward(const GatherKernel& kernel, const AttentionProblem& problem,
                    const ForwardArrays& arrays, Queue& queue) {
  const TensorView k = kernel.any_layout ? problem.k : readable(problem.k, queue);
  const TensorView v = kernel.any_layout ? problem.v : readable(problem.v, queue);
  const TensorView out = writable(arrays.out, queue);
  const SequenceTable sequences = prepare_forward(problem, arrays, out, queue);
  const SelectionSizes sizes = SelectionSizes::of(problem);
  GatherParams params = forward_params(kernel, problem, sizes, sequences, arrays, out, queue);
  share_lists(kernel.step, problem, sizes, params.lists, queue);
  // The merge does not keep the bits of a maximum.
  const Rest rest = arrays.lse_terms ? Rest{} : split(kernel, problem, sizes, params, queue);
  launch(kernel, params, rest, out.dtype, k, v, queue);
  deliver(arrays.out, out, queue);
}

void gather_forward(const GatherKernel& kernel, const CacheProblem& problem,
                    const ForwardArrays& arrays, Queue& queue) {
  const AttentionProblem& attention = problem.attention;
  const KvCache& cache = problem.cache;
  if (cache.block_table && cache.k.shape[0] * cache.k.shape[1] > INT_MAX) {
    throw Unsupported("the GPU gathers from a paged cache of at most 2^31 slots");
  }
  const TensorView out = writable(arrays.out, queue);
  const SequenceTable queries = prepare_queries(attention, arrays, out, queue);
  if (queries.count > 0) {
    const SelectionSizes sizes = SelectionSizes::of(attention);
    // All memory is in hand before the cache changes.
    GatherParams params = forward_params(kernel, attention, sizes, queries, arrays, out, queue);
    Lists& lists = params.lists;
    lists.cache = CacheIndex::of(problem);
    if (cache.block_table) lists.slots_per_page = lists.cache.page_size;
    params.k_scale = HeadScale::of(cache.k_scale);
    params.v_scale = HeadScale::of(cache.v_scale);
    if (cache.k.dtype == DType::kFloat8E4M3) {
      params.stored = problem.scaled_rows ? Stored::kScaledRows : Stored::kFp8;
    }
    Rest rest;
    if (!problem.batch_invariant) {
      share_lists(kernel.step, attention, sizes, lists, queue);
      rest = split(kernel, attention, sizes, params, queue);
    }

    // A sequence's only list finds a missing page by itself.
    const bool lists_differ = attention.q_len() > 1 || lists.mask.varies_by_head();
    if (problem.new_k || (cache.block_table && lists_differ)) {
      DecodeParams checked;
      checked.schedule.queries = queries, checked.schedule.cache = lists.cache;
      checked.schedule.kv_heads = attention.kv_heads(), checked.schedule.group = lists.group;
      checked.schedule.band = attention.band, checked.mask = lists.mask;
      checked.k_scale = params.k_scale, checked.v_scale = params.v_scale;
      lists.faulty = check_and_append(problem, checked, queue);
    }
    launch(kernel, params, rest, out.dtype, cache.k, cache.v, queue);
  }
  deliver(arrays.out, out, queue);
}

}  // namespace attnkit::gpu
