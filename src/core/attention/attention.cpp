#include "attnkit/attention.h"

#include "core/describe.h"
#include "core/dispatch.h"
#include "core/mask/lowering.h"
#include "core/row_arrays.h"

namespace attnkit {
void attention(const AttentionInputs& inputs, const AttentionResults& results,
               const AttentionOptions& options, const Context& context) {
  AttentionProblem problem = describe(inputs, options);
  if (results.keep_mask_plan) problem.mask_plan.keep = &results.keep_mask_plan;
  const ForwardArrays arrays = RowArrays(inputs.q, problem).attention_results(results);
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
