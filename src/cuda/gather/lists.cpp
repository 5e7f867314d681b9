// Lays out the lists of a call, for either pass.
#include <algorithm>
#include <bit>

#include "attnkit/error.h"
#include "cuda/gather/gather.h"
#include "cuda/ops/mask_plan.h"

namespace attnkit::gpu {

GatherParams gather_params(int rows_per_work, const AttentionProblem& problem,
                           const SelectionSizes& sizes, const SequenceTable& sequences,
                           Queue& queue) {
  if (std::int64_t{problem.batch()} * problem.q_len() * problem.heads() > kMaxLength) {
    throw Unsupported("the GPU gathers for at most 2^29 query tokens times heads at once");
  }
  GatherParams params;
  Lists& lists = params.lists;
  lists.sequences = sequences;
  lists.has_regular_keys = sizes.has_regular_keys;
  lists.per_line = problem.q_len();
  lists.per_token = problem.heads() / sizes.heads_per_list;
  lists.heads_per_list = sizes.heads_per_list;
  lists.group = problem.heads() / problem.kv_heads();
  lists.range = {0, sequences.count > 0 ? problem.batch() * problem.q_len() * lists.per_token : 0};
  lists.rows_per_work = rows_per_work;
  lists.works_per_part = ceil_div(sizes.heads_per_list, rows_per_work);
  params.q = Rows::of(problem.q), params.k = Rows::of(problem.k), params.v = Rows::of(problem.v);
  params.k_step = problem.k.strides[3], params.v_step = problem.v.strides[3];
  params.modifiers = modifiers_of(problem, queue);
  params.next_work = queue.counters(3);
  lists.mask = selecting_program_for(problem, queue);
  std::ranges::transform(lists.mask.leaves, lists.block_sizes.begin(), &MaskLeaf::keys_per_block);
  return params;
}

void share_lists(const GatherStep& step, const AttentionProblem& problem,
                 const SelectionSizes& sizes, Lists& lists, Queue& queue) {
  const int tokens = tokens_per_list(problem, sizes, step);
  if (tokens == 1 || lists.range.size() == 0) return;
  lists.token_shift = std::countr_zero(static_cast<unsigned>(tokens));
  lists.per_line = problem.packing ? problem.q_len() / tokens + problem.sequences()
                                   : ceil_div(problem.q_len(), tokens);
  lists.range.end = problem.batch() * lists.per_token * lists.per_line;

  Unions& unions = lists.unions;
  const int block_size = lists.block_sizes[0];
  unions.sharers = lists.mask.varies_by_head() ? 1 : int{lists.per_token};
  unions.capacity = std::min(tokens * ceil_div(static_cast<int>(sizes.keys), block_size),
                             ceil_div(problem.k_len(), block_size));
  unions.table =
      queue.scratch<int>(std::int64_t{lists.range.size() / unions.sharers} * (1 + unions.capacity));
  unite_selections(lists, queue);
}

}  // namespace attnkit::gpu
