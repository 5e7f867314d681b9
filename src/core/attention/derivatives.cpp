// Attention's backward, forward-mode and second derivatives.
#include "attnkit/derivatives.h"

#include "core/describe.h"
#include "core/dispatch.h"
#include "core/overlap.h"
#include "core/row_arrays.h"

namespace attnkit {
namespace {

/// What messages call the members of `InputGradients`.
struct GradientNames {
  std::string_view q, k, v, bias, sinks;
};

/// Checks the arrays of one call against its inputs.
struct DerivativeCall {
  const AttentionInputs& inputs;
  const AttentionOptions& options;
  const AttentionProblem problem = describe(inputs, options);
  const RowArrays rows{inputs.q, problem};

  [[nodiscard]] ForwardArrays saved(const AttentionResults& results) const {
    if (!results.lse) refuse("lse", "the array that attention wrote", "none");
    return {.out = rows.like_out("out", results.out, Access::kRead),
            .lse = rows.like_lse("lse", results.lse, Access::kRead),
            .lse_terms = rows.like_lse_terms(results.lse_terms, Access::kRead)};
  }

  [[nodiscard]] BackwardArrays backward(const AttentionResults& results,
                                        const ResultGradients& upstream,
                                        const InputGradients& gradients,
                                        const GradientNames& names) const {
    const ForwardArrays forward = saved(results);
    BackwardArrays arrays;
    arrays.out = forward.out;
    arrays.lse = *forward.lse;
    arrays.lse_terms = forward.lse_terms;
    arrays.d_out = rows.like_out("d_out", upstream.d_out, Access::kRead);
    arrays.d_lse = rows.like_lse("d_lse", upstream.d_lse, Access::kRead);
    arrays.dq = gradient_of({"q", inputs.q}, {names.q, gradients.dq});
    arrays.dk = gradient_of({"k", inputs.k}, {names.k, gradients.dk});
    arrays.dv = gradient_of({"v", inputs.v}, {names.v, gradients.dv});
    if (!arrays.adds_dv_to_dk() && share_memory(arrays.dk, arrays.dv)) {
      refuse(names.v, text("memory of its own, or the first columns of ", names.k),
             text("another array that overlaps ", names.k));
    }
    arrays.d_bias =
        like_optional("bias", options.bias, names.bias, gradients.d_bias, 4, Access::kWrite);
    arrays.d_sinks =
        like_optional("sinks", options.sinks, names.sinks, gradients.d_sinks, 1, Access::kWrite);
    return arrays;
  }

  /// `access` is to the tangents of the results.
  [[nodiscard]] Tangents tangents(const InputTangents& given, const ResultTangents& of_results,
                                  Access access) const {
    constexpr Access kRead = Access::kRead;
    return {.q = like_optional("q", inputs.q, "t_q", given.t_q, 4, kRead),
            .k = like_optional("k", inputs.k, "t_k", given.t_k, 4, kRead),
            .v = like_optional("v", inputs.v, "t_v", given.t_v, 4, kRead),
            .bias = like_optional("bias", options.bias, "t_bias", given.t_bias, 4, kRead),
            .sinks = like_optional("sinks", options.sinks, "t_sinks", given.t_sinks, 1, kRead),
            .out = rows.like_out("t_out", of_results.t_out, access),
            .lse = *rows.like_lse("t_lse", of_results.t_lse, access)};
  }

  void run(const auto& arrays, const Context& context) const {
    checked_backend(problem, context)->run(problem, arrays);
  }
};

}  // namespace

void attention_backward(const AttentionInputs& inputs, const AttentionResults& results,
                        const ResultGradients& upstream, const InputGradients& gradients,
                        const AttentionOptions& options, const Context& context) {
  const DerivativeCall call{inputs, options};
  constexpr GradientNames kNames{"dq", "dk", "dv", "d_bias", "d_sinks"};
  call.run(call.backward(results, upstream, gradients, kNames), context);
}

void attention_jvp(const AttentionInputs& inputs, const AttentionResults& results,
                   const InputTangents& tangents, const ResultTangents& result_tangents,
                   const AttentionOptions& options, const Context& context) {
  const DerivativeCall call{inputs, options};
  call.run(JvpArrays{call.saved(results), call.tangents(tangents, result_tangents, Access::kWrite)},
           context);
}

void attention_hvp(const AttentionInputs& inputs, const AttentionResults& results,
                   const ResultGradients& upstream, const InputTangents& tangents,
                   const ResultTangents& result_tangents, const InputGradients& products,
                   const AttentionOptions& options, const Context& context) {
  const DerivativeCall call{inputs, options};
  constexpr GradientNames kNames{"h_q", "h_k", "h_v", "h_bias", "h_sinks"};
  call.run(HvpArrays{call.backward(results, upstream, products, kNames),
                     call.tangents(tangents, result_tangents, Access::kRead)},
           context);
}

}  // namespace attnkit
