// Attention's forward-mode derivative, on the forward's schedule. The parts of a block whose keys
// were cut into strips are added in a fixed order, so the bits are the same on every run.
#include <optional>
#include <vector>

#include "cpu/jvp_worker.h"
#include "cpu/operations.h"

namespace attnkit::cpu {
namespace {

/// Five products for each tile, where the forward pass has two.
constexpr double kCostOverForward = 2.5;

template <class T>
void store(const JvpCall<T>& call, const RowBlock& block, const BlockTangents<T>& results) {
  const Tangents& arrays = call.arrays.tangents;
  for (int at = 0; at < block.panels; ++at) {
    const Panel panel(*block.unit, block.strip.item(block.first + at));
    call.kernels.store_columns(results.out[at], for_every_row(T{1}), panel.rows_in(arrays.out));
    for (int row = 0; row < panel.rows; ++row) {
      write_at(arrays.lse, panel.index_of(row), results.lse[at].at[row]);
    }
  }
}

template <class T>
void add(const TileKernels<T>& kernels, const RowBlock& block, BlockTangents<T>& sums,
         const BlockTangents<T>& part) {
  for (int at = 0; at < block.panels; ++at) {
    const int rows = Panel(*block.unit, block.strip.item(block.first + at)).rows;
    sums.out.vectors(at, rows, Lying::kAsColumns)
        .add(kernels, part.out.vectors(at, rows, Lying::kAsColumns));
    for (int row = 0; row < rows; ++row) sums.lse[at].at[row] += part.lse[at].at[row];
  }
}

}  // namespace

template <class T>
void jvp(const AttentionProblem& problem, const JvpArrays& arrays, const Context& context) {
  const CallKernels<T> kernels(problem);
  const KeySource source(problem);
  const PlannedMask mask(problem, context, source.gathering);
  const std::vector<Unit> units = units_of(problem, source.sequences, source.gathering, 1);
  const Normalisers<T> normalisers(problem, arrays.results, context);
  const JvpCall<T> call{problem, arrays, source, mask.program(), kernels, normalisers};

  const Workers workers(context, kCostOverForward * multiply_adds_of(units));
  const std::size_t panel_bytes =
      (3 * tiles_for(problem.qk_dim()) + 2 * tiles_for(problem.v_dim())) * sizeof(Tile<T>);
  const ForwardSchedule schedule =
      schedule_forward(units, problem.sequences(), panels_per_block(units, panel_bytes),
                       workers.count(), Splitting::kByTotalWork);
  const std::vector<ForwardTask>& tasks = schedule.tasks;
  const std::int64_t count = std::ssize(tasks);
  auto team = workers.make_team<JvpWorker<T>>(count, call, schedule.max_panels);
  auto wholes = workers.make_team<BlockTangents<T>>(count, schedule.max_panels, problem.v_dim());
  std::vector<std::optional<BlockTangents<T>>> parts(count);
  std::vector<std::int64_t> cut_blocks;  // each one's first task, which its others follow
  for (std::int64_t task = 0; task < count; ++task) {
    const auto& [block, keys] = tasks[task];
    if (keys.count == 1) continue;
    parts[task].emplace(block.panels, problem.v_dim());
    if (keys.index == 0) cut_blocks.push_back(task);
  }

  workers.for_each(count, [&](int worker, std::int64_t task) {
    if (parts[task]) return team[worker].run(tasks[task], *parts[task]);
    team[worker].run(tasks[task], wholes[worker]);
    store(call, tasks[task].block, wholes[worker]);
  });
  workers.for_each(std::ssize(cut_blocks), [&](int /*worker*/, std::int64_t at) {
    const std::int64_t first = cut_blocks[at];
    const ForwardTask& task = tasks[first];
    for (int strip = 1; strip < task.keys.count; ++strip) {
      add(kernels, task.block, *parts[first], *parts[first + strip]);
    }
    store(call, task.block, *parts[first]);
  });
}

ATTNKIT_INSTANTIATE(jvp)

}  // namespace attnkit::cpu
