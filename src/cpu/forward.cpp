// Attention's forward pass: an online softmax over each block's visible tiles.
#include <cmath>
#include <deque>
#include <limits>
#include <vector>

#include "cpu/instruction_set.h"
#include "cpu/operations.h"
#include "cpu/score_walk.h"
#include "cpu/workers.h"

namespace attnkit::cpu {
namespace {

template <class T>
class ForwardWorker {
 public:
  ForwardWorker(const AttentionProblem& problem, const MaskProgram& mask,
                const TileKernels<T>& kernels, int max_panels)
      : walk_(problem, mask, kernels, max_panels),
        problem_(problem),
        kernels_(kernels),
        softmax_(max_panels),
        out_(max_panels, problem.v_dim()) {}

  void run(const RowBlock& block, Strip keys, const ForwardArrays& results) {
    const FlushSubnormals flush;
    walk_.start(block);
    out_.clear(0, block.panels);
    for (int at = 0; at < block.panels; ++at) start_softmax(at, keys);

    walk_.for_each_tile(keys, [&](const ScoreTile<T>& tile) {
      RunningSoftmax<T>& softmax = softmax_[tile.panel];
      kernels_.absorb(tile.scores, tile.extent, softmax);
      if (tile.dropout) kernels_.multiply(tile.scores, tile.extent, *tile.dropout);
      kernels_.sum_over_keys(tile.scores, tile.values, problem_.v_dim(), tile.extent,
                             softmax.rescale, out_[tile.panel]);
    });

    for (int at = 0; at < block.panels; ++at) finish(at, results);
  }

 private:
  /// A sink is a key with no value, which the first strip has already absorbed.
  void start_softmax(int at, Strip keys) {
    RunningSoftmax<T>& softmax = softmax_[at];
    softmax.max = for_every_row(-std::numeric_limits<T>::infinity());
    softmax.sum = {};
    if (!problem_.sinks || keys.index != 0) return;
    const Panel& panel = walk_.panel(at);
    for (int row = 0; row < panel.rows; ++row) {
      softmax.max.at[row] = read_at<T>(*problem_.sinks, {panel.head(row)});
      softmax.sum.at[row] = 1;
    }
  }

  void finish(int at, const ForwardArrays& results) {
    const Panel& panel = walk_.panel(at);
    const RunningSoftmax<T>& softmax = softmax_[at];
    PerRow<T> inverse{};
    for (int row = 0; row < panel.rows; ++row) {
      const T sum = softmax.sum.at[row];
      inverse.at[row] = sum == 0 ? 0 : 1 / sum;
      if (!results.lse) continue;
      write_at(*results.lse, panel.index_of(row), double{softmax.max.at[row]} + std::log(sum));
    }
    kernels_.store_columns(out_[at], inverse, panel.rows_in(results.out));
  }

  ScoreWalk<T> walk_;
  const AttentionProblem& problem_;
  const TileKernels<T>& kernels_;
  std::vector<RunningSoftmax<T>> softmax_;
  TileSets<T> out_;  ///< unnormalised, as columns
};

/// One result for each strip of keys, to be merged. Their lse is in fp64, so that the merge still
/// weighs them rightly when the scores are huge.
class StripResults {
 public:
  StripResults(int strips, const TensorView& out, DType dtype, const Context& context) {
    TensorView rows = out;
    rows.rank = 3;
    for (int strip = 0; strip < strips; ++strip) {
      parts_.push_back({arrays_.emplace_back(out, dtype).view(),
                        arrays_.emplace_back(rows, DType::kFloat64).view()});
      fill(parts_.back().lse, -std::numeric_limits<double>::infinity(), context);
    }
  }

  [[nodiscard]] std::span<const Partial> parts() const { return parts_; }

 private:
  std::deque<TemporaryArray> arrays_;
  std::vector<Partial> parts_;
};

}  // namespace

template <class T>
void forward(const AttentionProblem& problem, const ForwardArrays& arrays, const Context& context) {
  const TileKernels<T>& kernels = chosen_kernels<T>();
  const PlannedMask mask(problem, context);
  const std::vector<Unit> units = units_of(problem);
  const Workers workers(context, multiply_adds_of(units));
  const std::size_t panel_bytes =
      (tiles_for(problem.qk_dim()) + tiles_for(problem.v_dim())) * sizeof(Tile<T>);
  const ForwardSchedule schedule =
      schedule_forward(units, panels_per_block(units, panel_bytes), workers.count());
  const int strips = schedule.key_strips;
  const std::int64_t tasks = std::ssize(schedule.blocks) * strips;

  auto team = workers.make_team<ForwardWorker<T>>(tasks, problem, mask.program(), kernels,
                                                  schedule.max_panels);
  if (strips == 1) {
    workers.for_each(tasks, [&](int worker, std::int64_t task) {
      team[worker].run(schedule.blocks[task], {}, arrays);
    });
    return;
  }
  const StripResults results(strips, arrays.out, kDTypeOf<T>, context);
  workers.for_each(tasks, [&](int worker, std::int64_t task) {
    const Strip keys{static_cast<int>(task % strips), strips};
    const Partial& part = results.parts()[keys.index];
    team[worker].run(schedule.blocks[task / strips], keys, {part.out, part.lse});
  });
  merge<T>(results.parts(), arrays, context);
}

template void forward<float>(const AttentionProblem&, const ForwardArrays&, const Context&);
template void forward<double>(const AttentionProblem&, const ForwardArrays&, const Context&);

}  // namespace attnkit::cpu
