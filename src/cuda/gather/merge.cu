// Joins the parts of each list.
#include "cuda/decode/merge.cuh"

#include "cuda/gather/gather.h"
#include "cuda/runtime/element_types.cuh"

namespace attnkit::gpu {
namespace {

template <class Element>
__global__ void merge_lists_kernel(const __grid_constant__ GatherParams params) {
  const Lists& lists = params.lists;
  const PartialResults& partials = params.partials;
  const int runs = partials.rows * partials.runs_per_row;
  pdl_wait();
  for_each_item(std::int64_t{lists.range.size()} * runs, [&](int item) {
    const ListWork list = lists.of_list(lists.range.begin + item / runs);
    const int row = item % runs / partials.runs_per_row, head = list.head + row;
    const int column = item % partials.runs_per_row * Run::kLength;
    if (list.token < 0) return;
    const int slot = item / runs * lists.parts;
    const UnitParts parts{.count = lists.parts, .first_slot = slot, .second_slot = slot + 1};
    PartialRun merged = merge_run<4>(partials, parts, row, column, 1);
    const float max_logit = max_logit_of(merged.max, merged.sum);
    if (params.sinks.data != nullptr) merged.absorb(PartialRun::of(Run{}, params.sinks[head]));
    Element* out = params.out.at<Element>(list.sequence, Axis::kQueries, list.token, head);
    store_within(merged.out(), out + column, params.out.columns - column);
    if (column == 0)
      params.results.store({merged.lse(), max_logit}, list.sequence, list.token, head);
  });
}

}  // namespace

void merge_lists(const GatherParams& params, DType dtype, Queue& queue) {
  const PartialResults& partials = params.partials;
  Queue::Grid grid = queue.grid_for(std::int64_t{params.lists.range.size()} * partials.rows *
                                    partials.runs_per_row);
  grid.pdl = true;
  with_element(dtype, [&]<class Element>(Element) {
    queue.launch(merge_lists_kernel<Element>, grid, params);
  });
}

}  // namespace attnkit::gpu
