// Shares a merge, or its backward pass, among the threads.
#include "cpu/instruction_set.h"
#include "cpu/merge_worker.h"
#include "cpu/operations.h"
#include "cpu/workers.h"

namespace attnkit::cpu {
namespace {

/// Calls `run(worker, first_row)` for every 64 rows.
template <class T, class Run>
void for_each_row_set(std::span<const Partial> parts, const Context& context, Run run) {
  const TileKernels<T>& kernels = chosen_kernels<T>();
  const TensorView& shape = parts.front().out;
  const auto workers = Workers::for_elements(context, shape.elements() * std::ssize(parts));
  const std::int64_t tasks = ceil_div(row_count(shape), kTileSize);
  auto team = workers.make_team<MergeWorker<T>>(tasks, parts.size(), kernels);
  workers.for_each(tasks,
                   [&](int worker, std::int64_t task) { run(team[worker], task * kTileSize); });
}

}  // namespace

template <class T>
void merge(std::span<const Partial> parts, const ForwardArrays& merged, const Context& context) {
  for_each_row_set<T>(parts, context, [&](MergeWorker<T>& worker, std::int64_t first_row) {
    worker.merge(parts, first_row, merged);
  });
}

template <class T>
void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                    std::span<const Partial> d_parts, const Context& context) {
  for_each_row_set<T>(parts, context, [&](MergeWorker<T>& worker, std::int64_t first_row) {
    worker.differentiate(parts, first_row, d_merged, d_parts);
  });
}

ATTNKIT_INSTANTIATE(merge)
ATTNKIT_INSTANTIATE(merge_backward)

}  // namespace attnkit::cpu
