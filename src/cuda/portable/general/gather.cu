// Attention over selected keys in any dtype, head dims and layout, with every modifier. A warp
// takes one head of one token, and uses no tensor core.
#include <cfloat>

#include "cuda/portable/general/attention.h"
#include "cuda/portable/general/gather_row.cuh"
#include "cuda/runtime/element_types.cuh"

namespace attnkit::gpu::general {
namespace {

constexpr int kWarps = 4;

/// Its token is negative if the warp has nothing to do.
ATTNKIT_DEVICE ListWork own_work(const GatherParams& params) {
  const int number = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  return number < params.works() ? params.lists.work(number) : ListWork{.token = -1};
}

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    gather_forward_kernel(const __grid_constant__ GatherParams params) {
  __shared__ Vector vectors[kWarps][2];
  auto& [q, out] = vectors[threadIdx.x / kWarpSize];
  const ListWork work = own_work(params);
  if (work.token < 0) return;
  const GatheredRow<Element> row(params, work);
  row.load(q, params.q);
  row.for_each_column(params.v, [&](int column) { out[column] = 0.0F; });

  float max = -FLT_MAX, sum = 0.0F;
  const auto raise = [&](float top) {
    if (top <= max) return;
    const float rescale = expf(max - top);
    row.for_each_column(params.v, [&](int column) { out[column] *= rescale; });
    sum *= rescale;
    max = top;
  };
  const bool missed_a_page = row.for_each_key([&](const auto& key) {
    const auto score = row.score(q, key);
    raise(fmaxf(max_over<kWarpSize>(score.logit), max));
    const float weight = expf(score.logit - max);
    sum += sum_over<kWarpSize>(weight);
    row.add(out, key, true, weight * score.kept);
  });

  if (missed_a_page || work.faulty) sum = NAN;
  const float max_logit = max_logit_of(max, sum);
  const bool whole = params.lists.parts == 1;
  if (const float sink =
          params.sinks.data != nullptr && whole ? params.sinks[work.head] : -kInfinity;
      sink != -kInfinity) {
    raise(sink);
    sum += expf(sink - max);
  }
  const float factor = sum == 0.0F ? 0.0F : params.v_scale[work.kv_head] / sum;
  const LseTerms<float> terms{sum == 0.0F ? 0.0F : max, logf(sum)};
  if (!whole) {
    const std::int64_t at = params.partial_row(work, 0);
    float* to = params.partials.out + at * params.partials.width;
    row.for_each_column(params.v, [&](int column) { to[column] = out[column] * factor; });
    params.partials.lse[at] = terms;
    return;
  }
  Element* to = row.in(params.out);
  row.for_each_column(params.v, [&](int at) { to[at] = static_cast<Element>(out[at] * factor); });
  params.results.store({terms.max + terms.rest, max_logit}, work.sequence, work.token, work.head);
  if (auto* saved =
          params.terms.rows.at<float>(work.sequence, Axis::kQueries, work.token, work.head)) {
    saved[0] = terms.max;
    saved[params.terms.term_stride] = terms.rest;
  }
}

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    gather_backward_kernel(const __grid_constant__ GatherParams params, const KeySums dk,
                           const KeySums dv) {
  __shared__ Vector vectors[kWarps][3];
  auto& [q, d_out, dq] = vectors[threadIdx.x / kWarpSize];
  const ListWork work = own_work(params);
  if (work.token < 0) return;
  const GatheredRow<Element> row(params, work);
  row.load(q, params.q);
  row.load(d_out, params.d_out);
  row.for_each_column(params.q, [&](int column) { dq[column] = 0.0F; });
  const RowStatistics statistics = params.statistics_of(work.sequence, work.token, work.head);

  row.for_each_key([&](const auto& key) {
    const auto score = row.score(q, key);
    const float weight = expf(score.logit - statistics.max - statistics.lse);
    const float d_logit = weight * (score.kept * row.dot(d_out, key, true) - statistics.delta);
    if (params.d_bias.sums != nullptr && key.index >= 0) {
      add_share(params.d_bias, row.offset_in(params.d_bias_rows, key), d_logit);
    }
    const float d_product = d_logit * score.cap_slope * params.modifiers.scale;
    row.add(dq, key, false, d_product);
    row.scatter(dk, key, d_product, q, params.q);
    row.scatter(dv, key, weight * score.kept, d_out, params.d_out);
  });
  Element* to = row.in(params.out);
  row.for_each_column(params.q, [&](int column) { to[column] = static_cast<Element>(dq[column]); });
}

Queue::Grid grid_of(const GatherParams& params) {
  return {ceil_div(params.lists.works(), kWarps), kWarps * kWarpSize};
}

void launch_forward(const GatherParams& params, DType dtype, const TensorView&, const TensorView&,
                    Queue& queue) {
  with_element(dtype, [&]<class Element>(Element) {
    queue.launch(gather_forward_kernel<Element>, grid_of(params), params);
  });
}

constexpr GatherKernel kKernel{.step = {.rows = 1},
                               .works_per_multiprocessor = 32,
                               .forward = launch_forward,
                               .any_layout = true,
                               .makes_logits = true};

}  // namespace

void gather_forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  gpu::gather_forward(kKernel, problem, arrays, queue);
}

void gather_from_cache(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  gpu::gather_forward(kKernel, problem, arrays, queue);
}

void gather_backward(const AttentionProblem& problem, const BackwardArrays& arrays, Queue& queue) {
  GatherBackward(kKernel, problem, SelectionSizes::of(problem), arrays, false, queue)
      .run(KeySums::Layout::kInOrder,
           [&](const GatherParams& params, const KeySums& dk, const KeySums& dv) {
             with_element(problem.q.dtype, [&]<class Element>(Element) {
               queue.launch(gather_backward_kernel<Element>, grid_of(params), params, dk, dv);
             });
           });
}

}  // namespace attnkit::gpu::general
