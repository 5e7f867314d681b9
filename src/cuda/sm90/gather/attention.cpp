#include <climits>
#include <numeric>

#include "core/mask/lowering.h"
#include "cuda/attention.h"
#include "cuda/sm90/gather/kernels.h"
#include "cuda/sm90/gather/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

void launch(bool backward, const GatherParams& given, DType dtype, const TensorView& k,
            const TensorView& v, Queue& queue) {
  const ListParams params{given,
                          RowNumbering::of(k, v, given.lists.cache.table.data != nullptr).value(),
                          starts_in_waves(given.lists, k, v, queue.info())};
  with_dims<Dims::k128, Dims::k256, Dims::k512, Dims::k576, Dims::kLatents>(
      dtype, dims_of(k, v), [&](auto constant, auto chosen) {
        launch_gather_attention<constant(), chosen()>(backward, params, queue);
      });
}

constexpr GatherKernel kKernel{
    .step = kForwardStep,
    .works_per_multiprocessor = 1,
    .forward = [](const GatherParams& params, DType dtype, const TensorView& k, const TensorView& v,
                  Queue& queue) { launch(false, params, dtype, k, v, queue); }};

/// The lists of a backward take turns at this memory.
struct Turns {
  SavedSteps saved;
  int lists = 0;  ///< in each
};

Turns allocate_turns(const AttentionProblem& problem, const SelectionSizes& sizes,
                     const Lists& lists, Queue& queue) {
  SavedSteps saved{.capacity = static_cast<int>(max_of<std::int64_t>(sizes.steps, 1)),
                   .rows = round_up(lists.heads_per_list, kDepthOfSavedRows)};
  if (lists.token_shift > 0) {
    saved.capacity =
        max_of(ceil_div(lists.unions.capacity * lists.block_sizes[0], kKeysPerStep), 1);
    saved.rows = kWideRows;
  }
  const std::int64_t keys = std::int64_t{saved.capacity} * kKeysPerStep;
  const std::int64_t score_bytes = keys * 2 * saved.rows * size_of(problem.q.dtype);
  const int wave = ceil_div(queue.info().multiprocessors, int{lists.works_per_part});
  const int count = min_of(lists_per_turn(problem.q, score_bytes + keys * 4, wave),
                           max_of(lists.range.size(), 1));
  saved.scores = queue.scratch<char>(count * score_bytes);
  saved.slots = queue.scratch<int>(count * (keys + 1));
  saved.counts = saved.slots + count * keys;
  return {saved, count};
}

void scatter(const GatherParams& params, DType dtype, const KeySums& sums,
             std::initializer_list<ScatterTerm> terms, Queue& queue) {
  ScatterParams scatter{params.lists, params.saved, sums, {}, static_cast<int>(terms.size())};
  std::ranges::copy(terms, scatter.terms);
  const int sequences = params.lists.sequences.packed != nullptr ? params.lists.sequences.count : 1;
  const int bytes = sums.mode == KeySums::Mode::kFloats    ? 4
                    : sums.mode == KeySums::Mode::kMeasure ? 0
                                                           : 8;
  scatter.ranges = scatter_ranges(std::int64_t{sums.keys / sequences} * sums.width * bytes,
                                  params.saved.capacity, queue.info());
  with_constant<DType::kFloat16, DType::kBFloat16>(
      dtype, [&](auto constant) { launch_scatter<constant()>(scatter, queue); });
}

}  // namespace

std::optional<RowNumbering> RowNumbering::of(const TensorView& k, const TensorView& v, bool paged) {
  struct Steps {
    std::int64_t per_page, per_row, bytes;
  };
  const auto steps_of = [&](const TensorView& array) -> Steps {
    const Rows rows = Rows::of(array);
    const std::int64_t unit =
        paged ? std::gcd(rows.batch_stride, rows.row_stride) : rows.row_stride;
    const std::int64_t bytes = unit * size_of(array.dtype);
    if (!paged || unit == 0) return {0, 1, bytes};
    return {rows.batch_stride / unit, rows.row_stride / unit, bytes};
  };
  const Steps of_k = steps_of(k), of_v = steps_of(v);
  if (of_k.per_page != of_v.per_page || of_k.per_row != of_v.per_row ||
      max_of(std::abs(of_k.bytes), std::abs(of_v.bytes)) > INT_MAX ||
      k.shape[0] * of_k.per_page + k.shape[1] * of_k.per_row > INT_MAX) {
    return std::nullopt;
  }
  return RowNumbering{static_cast<int>(of_k.per_page),
                      static_cast<int>(of_k.per_row),
                      {static_cast<int>(of_k.bytes), static_cast<int>(of_v.bytes)}};
}

void gather_forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  gpu::gather_forward(kKernel, problem, arrays, queue);
}

void gather_from_cache(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  gpu::gather_forward(kKernel, problem, arrays, queue);
}

void gather_backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue) {
  const SelectionSizes sizes = SelectionSizes::of(problem);
  // Neighbouring queries share their regular keys, so tiles sum those gradients on chip.
  if (sizes.has_regular_keys) {
    AttentionProblem regular = problem;
    regular.regular_keys_only = true;
    BackwardArrays of_keys = arrays;
    of_keys.d_sinks = std::nullopt;
    run_backward(regular, of_keys, queue);
  }

  GatherKernel kernel = kKernel;
  kernel.step = backward_step(dims_of(problem.k, problem.v));
  GatherBackward backward(kernel, problem, sizes, arrays, sizes.has_regular_keys, queue);
  const DType dtype = problem.q.dtype;
  const Turns turns = allocate_turns(problem, sizes, backward.lists(), queue);
  backward.run(
      KeySums::Layout::kByThread, [&](GatherParams params, const KeySums& dk, const KeySums& dv) {
        const ScatterTerm to_keys{params.q, 0, params.modifiers.scale}, to_values{params.d_out, 1};
        params.saved = turns.saved;
        const Range all = params.lists.range;
        for (int first = all.begin; first < all.end; first += turns.lists) {
          params.lists.range = {first, min_of(first + turns.lists, all.end)};
          launch(true, params, dtype, backward.problem().k, backward.problem().v, queue);
          if (dk.sums == dv.sums) {
            scatter(params, dtype, dk, {to_keys, to_values}, queue);
          } else {
            scatter(params, dtype, dk, {to_keys}, queue);
            scatter(params, dtype, dv, {to_values}, queue);
          }
        }
      });
}

}  // namespace attnkit::gpu::sm90
