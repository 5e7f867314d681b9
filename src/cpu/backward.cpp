// Attention's backward pass, and its derivative. No two tasks add to the same memory at once, and
// partial sums are joined in a fixed order, so the results have the same bits on every run.
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/backward_worker.h"
#include "cpu/hessian_terms.h"
#include "cpu/modifier_gradients.h"
#include "cpu/operations.h"

namespace attnkit::cpu {
namespace {

/// For each tile, where a pass has `Terms::kProducts`.
constexpr double kForwardProducts = 2;

/// Units that add to the same slice of a broadcast bias go in different waves.
std::vector<std::vector<Unit>> waves_of(const std::vector<Unit>& units,
                                        const OptionalTensor& bias_sums) {
  if (!bias_sums) return {units};
  std::map<std::pair<int, int>, std::size_t> next_wave;
  std::vector<std::vector<Unit>> waves;
  for (const Unit& unit : units) {
    const std::size_t wave = next_wave[{bias_sums->shape[0] == 1 ? 0 : unit.sequence.index,
                                        bias_sums->shape[1] == 1 ? 0 : unit.kv_head}]++;
    if (wave == waves.size()) waves.emplace_back();
    waves[wave].push_back(unit);
  }
  return waves;
}

/// Likewise, rows that add to the same row of the bias stay in one strip.
bool may_cut_rows(const AttentionProblem& problem, const OptionalTensor& bias_sums) {
  if (!bias_sums) return true;
  const bool shared_by_group = bias_sums->shape[1] == 1 && problem.heads() > problem.kv_heads();
  return bias_sums->shape[2] != 1 && !shared_by_group;
}

template <class T, class Terms>
class Wave {
 public:
  Wave(const BackwardCall<T>& call, std::span<const Unit> units, const Context& context)
      : call_(call),
        workers_(context, Terms::kProducts / kForwardProducts * multiply_adds_of(units)),
        tasks_(
            schedule_backward(units, may_cut_rows(call.problem, call.bias_sums), workers_.count())),
        partials_(tasks_.size()) {
    std::int64_t max_own_cells = 0;
    for (std::size_t at = 0; at < tasks_.size(); ++at) {
      const auto& [unit, rows, keys] = tasks_[at];
      const std::int64_t panels = rows.size(unit->panels()), cells = keys.size(unit->cells());
      if (rows.count == 1) max_own_cells = std::max(max_own_cells, cells);
      if (rows.count == 1 && keys.count == 1) continue;
      partials_[at] = std::make_unique<GradientSums<T>>(
          call.problem, call.arrays, keys.count > 1 ? panels : 0, rows.count > 1 ? cells : 0);
    }
    const std::size_t panel_bytes = (Terms::kQuerySets * tiles_for(call.problem.qk_dim()) +
                                     Terms::kValueSets * tiles_for(call.problem.v_dim())) *
                                    sizeof(Tile<T>);
    team_ = workers_.make_team<BackwardWorker<T, Terms>>(
        std::ssize(tasks_), call, panels_per_block(units, panel_bytes), max_own_cells);
    any_partial_ = tasks_.size() > units.size();
  }

  void run() {
    workers_.for_each(std::ssize(tasks_), [&](int worker, std::int64_t task) {
      team_[worker].run(tasks_[task], partials_[task].get());
    });
    if (!any_partial_) return;
    workers_.for_each(std::ssize(tasks_), [&](int /*worker*/, std::int64_t task) {
      if (tasks_[task].keys.count > 1) join_dq(task);
      if (tasks_[task].rows.count > 1) join_dk_dv(task);
    });
  }

 private:
  /// The tasks of a row strip take turns to sum one of its panels.
  void join_dq(std::int64_t task) const {
    const auto& [unit, rows, keys] = tasks_[task];
    const Peers peers{task - keys.index, 1, keys.count};
    for (std::int64_t at = keys.index; at < rows.size(unit->panels()); at += keys.count) {
      call_.store_dq({*unit, rows.item(at)}, total(&GradientSums<T>::dq, at, peers));
    }
  }

  /// The tasks of a key strip take turns to sum one of its cells.
  void join_dk_dv(std::int64_t task) const {
    const auto& [unit, rows, keys] = tasks_[task];
    const Peers peers{task - std::int64_t{rows.index} * keys.count, keys.count, rows.count};
    for (std::int64_t at = rows.index; at < keys.size(unit->cells()); at += rows.count) {
      call_.store_dk_dv(*unit, static_cast<int>(keys.item(at)),
                        total(&GradientSums<T>::dk, at, peers),
                        total(&GradientSums<T>::dv, at, peers));
    }
  }

  /// The tasks that hold parts of the same gradients.
  struct Peers {
    std::int64_t first, stride;
    int count;
  };

  /// Adds one set of tiles from every peer into the first peer's.
  Tile<T>* total(TileSets<T> GradientSums<T>::*gradient, std::int64_t set, Peers peers) const {
    const TileSets<T>& sums = *partials_[peers.first].*gradient;
    for (int peer = 1; peer < peers.count; ++peer) {
      const Tile<T>* terms = (*partials_[peers.first + peer * peers.stride].*gradient)[set];
      for (Tile<T>* sum = sums[set]; sum != sums[set + 1]; ++sum, ++terms) {
        call_.kernels.add(*sum, {{0, kTileSize}, kTileSize}, *terms);
      }
    }
    return sums[set];
  }

  const BackwardCall<T>& call_;
  Workers workers_;
  std::vector<BackwardTask> tasks_;
  std::vector<std::unique_ptr<GradientSums<T>>> partials_;  ///< null for a unit's only task
  std::vector<BackwardWorker<T, Terms>> team_;
  bool any_partial_ = false;
};

template <class T, class Terms>
void sum_terms(const AttentionProblem& problem, const BackwardArrays& arrays,
               const Tangents* tangents, const Context& context) {
  const CallKernels<T> kernels(problem);
  const KeySource source(problem);
  const PlannedMask mask(problem, context, source.gathering);
  const std::vector<Unit> units = units_of(problem, source.sequences, source.gathering, 1);
  const Normalisers<T> normalisers(
      problem, {.out = arrays.out, .lse = arrays.lse, .lse_terms = arrays.lse_terms}, context);
  BackwardCall<T> call{problem, arrays,      tangents, source, mask.program(),
                       kernels, normalisers, {},       {}};

  std::optional<TemporaryArray> sink_terms;
  if (problem.sinks) {
    call.sink_terms = sink_terms.emplace(arrays.lse, kDTypeOf<T>).view();
    fill(sink_terms->view(), 0, context);
  }
  std::optional<Accumulator> d_bias;
  if (arrays.d_bias) {
    const bool varies_by_key = arrays.d_bias->shape[3] != 1;
    d_bias.emplace(*arrays.d_bias, varies_by_key ? kDTypeOf<T> : DType::kFloat64, context);
    if (varies_by_key) call.bias_sums = d_bias->sums();
  }

  for (const std::vector<Unit>& wave : waves_of(units, call.bias_sums)) {
    Wave<T, Terms>(call, wave, context).run();
  }

  if (sink_terms && arrays.d_sinks) sum_sink_terms(sink_terms->view(), *arrays.d_sinks);
  if (d_bias) {
    // d_lse is held fixed, so it has no tangent.
    const OptionalTensor d_lse = tangents != nullptr ? std::nullopt : arrays.d_lse;
    if (!call.bias_sums) sum_row_shifts(units, arrays.lse, d_lse, call.sink_terms, d_bias->sums());
    d_bias->finish(context);
  }
}

}  // namespace

template <class T>
void backward(const AttentionProblem& problem, const BackwardArrays& arrays,
              const Context& context) {
  sum_terms<T, GradientTerms<T>>(problem, arrays, nullptr, context);
}

template <class T>
void hvp(const AttentionProblem& problem, const HvpArrays& arrays, const Context& context) {
  sum_terms<T, HessianTerms<T>>(problem, arrays.backward, &arrays.tangents, context);
}

ATTNKIT_INSTANTIATE(backward)
ATTNKIT_INSTANTIATE(hvp)

}  // namespace attnkit::cpu
