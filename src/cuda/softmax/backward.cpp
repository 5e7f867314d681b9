#include "cuda/softmax/backward.h"

#include <utility>

#include "cuda/ops/arrays.h"
#include "cuda/ops/packing.h"

namespace attnkit::gpu {

void clear_gradients(const BackwardArrays& arrays, Queue& queue) {
  for (const OptionalTensor& gradient :
       {{arrays.dq}, {arrays.dk}, {arrays.dv}, arrays.d_bias, arrays.d_sinks}) {
    if (gradient) fill(*gradient, 0.0F, queue);
  }
}

TensorView recover_lse_terms(Forward forward, AttentionProblem problem,
                             const BackwardArrays& arrays, Queue& queue) {
  TensorView out = arrays.dq, terms = arrays.dq;
  out.shape[3] = problem.v.shape[3] = min_of(problem.qk_dim(), problem.v_dim());
  terms.shape[3] = 2;
  terms = queue.scratch_like(terms, DType::kFloat32);
  forward(problem,
          {.out = out, .lse_terms = terms, .only_if = find_huge_lse(arrays.lse, out.dtype, queue)},
          queue);
  return terms;
}

StatisticsTable allocate_statistics(const AttentionProblem& problem, int tile_rows, bool logits,
                                    Queue& queue) {
  const TileSlots slots = TileSlots::of(problem.sequences(), problem.packing.has_value(),
                                        Axis::kQueries, problem.q_len(), tile_rows);
  return {queue.scratch<float>(StatisticsTable::floats_for(slots, problem.heads())), slots, logits,
          logits ? 1.0F : static_cast<float>(problem.scale)};
}

SequenceTable prepare_gradients(const AttentionProblem& problem, BackwardArrays& written,
                                int key_heads, Queue& queue) {
  written.dq = writable(written.dq, queue);
  for (TensorView* gradient : {&written.dk, &written.dv}) {
    const bool is_summed = std::exchange(gradient->shape[2], key_heads) != key_heads;
    *gradient =
        is_summed ? queue.scratch_like(*gradient, gradient->dtype) : writable(*gradient, queue);
  }
  return prepare_sequences(
      problem, {{written.dq}, {written.dk, Axis::kKeys}, {written.dv, Axis::kKeys}}, queue);
}

void finish_gradients(const AttentionProblem& problem, const BackwardArrays& arrays,
                      const BackwardArrays& written, const StatisticsTable& statistics,
                      Queue& queue) {
  deliver(arrays.dq, written.dq, queue);
  deliver(arrays.dk, written.dk, queue);
  deliver(arrays.dv, written.dv, queue);
  if (arrays.d_sinks && problem.sinks) {
    compute_sink_gradients(statistics, *problem.sinks, *arrays.d_sinks, queue);
  }
}

TensorView place_bias_sums(const AttentionProblem& problem, const TensorView& d_bias,
                           const std::array<std::int64_t, 4>& shape, Queue& queue) {
  if (shape == d_bias.shape && !converts_bias(problem)) return d_bias;
  TensorView sums = d_bias;
  sums.shape = shape;
  return queue.scratch_like(sums, DType::kFloat32);
}

}  // namespace attnkit::gpu
