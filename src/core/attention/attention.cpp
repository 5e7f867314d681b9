#include "attnkit/attention.h"

#include "core/describe.h"
#include "core/dispatch.h"
#include "core/mask/lowering.h"
#include "core/overlap.h"
#include "core/row_arrays.h"

namespace attnkit {
void attention(const AttentionInputs& inputs, const AttentionResults& results,
               const AttentionOptions& options, const Context& context) {
  AttentionProblem problem = describe(inputs, options);
  if (results.keep_mask_plan) problem.mask_plan.keep = &results.keep_mask_plan;
  const ForwardArrays arrays = RowArrays(inputs.q, problem).attention_results(results);
  checked_backend(problem, context)->run(problem, arrays);
}

void attention_backward(const AttentionInputs& inputs, const AttentionResults& results,
                        const ResultGradients& upstream, const InputGradients& gradients,
                        const AttentionOptions& options, const Context& context) {
  const AttentionProblem problem = describe(inputs, options);
  if (!results.lse) refuse("lse", "the array that attention wrote", "none");
  const RowArrays rows(inputs.q, problem);
  BackwardArrays arrays;
  arrays.out = rows.like_out("out", results.out, Access::kRead);
  arrays.lse = *rows.like_lse("lse", results.lse, Access::kRead);
  arrays.lse_terms = rows.like_lse_terms(results.lse_terms, Access::kRead);
  arrays.d_out = rows.like_out("d_out", upstream.d_out, Access::kRead);
  arrays.d_lse = rows.like_lse("d_lse", upstream.d_lse, Access::kRead);
  arrays.dq = gradient_of({"q", inputs.q}, {"dq", gradients.dq});
  arrays.dk = gradient_of({"k", inputs.k}, {"dk", gradients.dk});
  arrays.dv = gradient_of({"v", inputs.v}, {"dv", gradients.dv});
  if (!arrays.adds_dv_to_dk() && share_memory(arrays.dk, arrays.dv)) {
    refuse("dv", "memory of its own, or the first columns of dk", "another array that overlaps dk");
  }
  arrays.d_bias = optional_gradient_of("bias", options.bias, gradients.d_bias, 4);
  arrays.d_sinks = optional_gradient_of("sinks", options.sinks, gradients.d_sinks, 1);
  checked_backend(problem, context)->run(problem, arrays);
}

std::size_t mask_plan_bytes(const AttentionInputs& inputs, const AttentionOptions& options) {
  return lower_mask(describe(inputs, options)).bytes;
}

void plan_mask(const AttentionInputs& inputs, const AttentionOptions& options, void* plan,
               const Context& context) {
  AttentionProblem problem = describe(inputs, options);
  problem.mask_plan = {};
  const auto backend = checked_backend(problem, context);
  if (lower_mask(problem).bytes == 0) return;
  if (plan == nullptr || reinterpret_cast<std::uintptr_t>(plan) % 64 != 0) {
    refuse("plan", "memory aligned to 64 bytes", text("the address ", plan));
  }
  problem.mask_plan = {plan};
  backend->plan_mask(problem);
}

std::string explain(const AttentionInputs& inputs, const AttentionOptions& options,
                    const Context& context) {
  return explanation(describe(inputs, options), context);
}

}  // namespace attnkit
