#include "cuda/ops/arrays.h"
#include "cuda/sm90/wide/kernels.h"
#include "cuda/softmax/backward.h"

namespace attnkit::gpu::sm90 {
namespace {

constexpr int kKeptRows = kWideCluster * kWideRows;

WideArray array_of(const TensorView& array, const AttentionProblem& problem) {
  return {make_tensor_map(array, problem.packing.has_value(), kWideRows), Rows::of(array)};
}

void schedule(WideParams& params, const AttentionProblem& problem, Axis kept, Queue& queue) {
  schedule_workload(params.workload, problem, {.kept = kept, .kept_rows = kKeptRows}, queue);
}

/// Calls `use(dtype, dims, features)` with constants.
template <Dims... kChoices, class Use>
void with_variant(const AttentionProblem& problem, Dims dims, Use use) {
  with_dims<kChoices...>(problem.q.dtype, dims, [&](auto dtype, auto chosen) {
    with_constant<Features::kPlain, Features::kMasked>(
        features_of(problem), [&](auto features) { use(dtype, chosen, features); });
  });
}

}  // namespace

void wide_forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  const TensorView k = readable(problem.k, queue), v = readable(problem.v, queue);
  const TensorView q = readable(problem.q, queue), out = writable(arrays.out, queue);
  WideParams params{gpu::ForwardParams::of(problem, arrays, out, {kKeptRows, kWideRows}, queue),
                    {array_of(q, problem)},
                    {array_of(k, problem), array_of(v, problem)},
                    Rows::of(out),
                    {}};
  schedule(params, problem, Axis::kQueries, queue);
  with_variant<Dims::kLatents, Dims::k576, Dims::k512>(
      problem, dims_of(k, v), [&](auto dtype, auto dims, auto features) {
        launch_wide_forward<dtype(), dims(), features()>(params, queue);
      });
  deliver(arrays.out, out, queue);
}

void wide_backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue) {
  // Its heads take turns at each tile of queries.
  const int heads_per_work =
      passes_in_step(problem) ? heads_per_key_tile(problem, queue.info()) : 1;
  BackwardArrays used = arrays;
  const SequenceTable sequences =
      prepare_gradients(problem, used, problem.heads() / heads_per_work, queue);
  used.out = readable(arrays.out, queue);
  used.d_out = readable(arrays.d_out, queue);
  const WideArray queries[]{array_of(readable(problem.q, queue), problem),
                            array_of(used.d_out, problem)};
  const WideArray keys[]{array_of(readable(problem.k, queue), problem),
                         array_of(readable(problem.v, queue), problem)};

  WideParams params{};
  params.statistics = allocate_statistics(problem, kWideRows, false, queue);
  params.workload = make_workload(problem, sequences, {kKeptRows, kWideRows}, queue);
  compute_statistics(params.statistics, params.workload, used, {}, queue);

  for (const Pass pass : {Pass::kQueries, Pass::kKeys, Pass::kValues}) {
    const bool keeps_keys = pass != Pass::kQueries;
    if (pass == Pass::kKeys) {
      params.workload.mask = plan_tiles(problem, sequences, {kWideRows, kKeptRows, true}, queue);
      params.workload.heads_per_work = heads_per_work;
    }
    std::copy_n(keeps_keys ? keys : queries, 2, params.kept);
    std::copy_n(keeps_keys ? queries : keys, 2, params.passing);
    params.out = Rows::of(pass == Pass::kQueries ? used.dq
                          : pass == Pass::kKeys  ? used.dk
                                                 : used.dv);
    schedule(params, problem, kept_axis(pass), queue);
    with_variant<Dims::k576, Dims::k512>(problem, problem.qk_dim() > 512 ? Dims::k576 : Dims::k512,
                                         [&](auto dtype, auto dims, auto features) {
                                           launch_wide_backward<dtype(), dims(), features()>(
                                               pass, params, queue);
                                         });
  }
  finish_gradients(problem, arrays, used, params.statistics, queue);
}

}  // namespace attnkit::gpu::sm90
