#include "cuda/softmax/backward.h"

#include "core/checks.h"
#include "cuda/gather/gather.h"
#include "cuda/ops/arrays.h"

namespace attnkit::gpu {
namespace {

/// How many scores an element of the bias is added to, at most.
std::int64_t scores_sharing(const TensorView& bias, const AttentionProblem& problem) {
  const auto shared = [&](int axis, std::int64_t extent) {
    return bias.shape[axis] == 1 ? extent : 1;
  };
  const std::int64_t rows = shared(0, problem.sequences()) * shared(2, problem.q_len());
  const std::int64_t tokens = std::int64_t{problem.batch()} * problem.q_len();
  return min_of(rows, tokens) * shared(1, problem.heads()) * shared(3, problem.k_len());
}

}  // namespace

GatherBackward::GatherBackward(const GatherKernel& kernel, const AttentionProblem& problem,
                               const SelectionSizes& sizes, const BackwardArrays& arrays,
                               bool have_a_start, Queue& queue)
    : problem_(problem),
      arrays_(arrays),
      used_(arrays),
      have_a_start_(have_a_start),
      queue_(queue) {
  if (problem.packing && !have_a_start) {
    // What `prepare_sequences` writes for malformed offsets must stay.
    fill(arrays.dk, 0.0F, queue);
    fill(arrays.dv, 0.0F, queue);
    have_a_start_ = true;
  }
  used_.dq = writable(arrays.dq, queue);
  const SequenceTable sequences = prepare_sequences(
      problem, {{used_.dq}, {arrays.dk, Axis::kKeys}, {arrays.dv, Axis::kKeys}}, queue);
  problem_.q = readable(problem.q, queue);
  if (!kernel.any_layout) {
    problem_.k = readable(problem.k, queue);
    problem_.v = readable(problem.v, queue);
  }
  used_.out = readable(arrays.out, queue);
  used_.d_out = readable(arrays.d_out, queue);

  params_ = gather_params(kernel.step.rows, problem_, sizes, sequences, queue);
  share_lists(kernel.step, problem, sizes, params_.lists, queue);
  params_.out = Rows::of(used_.dq);
  params_.d_out = Rows::of(used_.d_out);
  params_.statistics = allocate_statistics(problem, kStatisticsRows, kernel.makes_logits, queue);
  Workload workload{};
  workload.sequences = sequences;
  compute_statistics(params_.statistics, workload, used_, {}, queue);
}

void GatherBackward::run(
    KeySums::Layout layout,
    const std::function<void(const GatherParams&, const KeySums&, const KeySums&)>& add) {
  const bool joint = arrays_.adds_dv_to_dk();
  const std::int64_t terms = std::int64_t{problem_.q_len()} * problem_.heads();
  const auto sums_for = [&](const TensorView& gradient) {
    return problem_.deterministic ? KeySums::exact(gradient, terms, queue_)
                                  : KeySums::of(gradient, layout, queue_);
  };
  KeySums dk = sums_for(arrays_.dk), dv = joint ? dk : sums_for(arrays_.dv);
  const OptionalTensor& d_bias = arrays_.d_bias;
  KeySums bias_sums;
  if (d_bias) {
    bias_sums = KeySums::of_bias(*d_bias, scores_sharing(*d_bias, problem_), problem_.deterministic,
                                 queue_);
    params_.d_bias_rows = ScoreArray::of(broadcasting(packed(*d_bias)));
  }
  if (problem_.deterministic) {
    const bool measures_bias = bias_sums.mode == KeySums::Mode::kMeasure;
    if (measures_bias) params_.d_bias = bias_sums;
    add(params_, dk, dv);
    dk.mode = dv.mode = KeySums::Mode::kFixedPoint;
    if (measures_bias) bias_sums.mode = KeySums::Mode::kFixedPoint;
  }
  params_.d_bias = bias_sums;
  add(params_, dk, dv);
  if (d_bias) round_bias_sums(bias_sums, *d_bias, queue_);
  round_key_sums(dk, arrays_.dk, have_a_start_, queue_);
  if (!joint) round_key_sums(dv, arrays_.dv, have_a_start_, queue_);
  finish_gradients(problem_, arrays_, used_, params_.statistics, queue_);
}

}  // namespace attnkit::gpu
