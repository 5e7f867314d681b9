#include "attnkit/mla.h"

#include "core/cache/checks.h"
#include "core/describe.h"
#include "core/dispatch.h"
#include "core/row_arrays.h"

namespace attnkit {

void mla_attention(const MlaInputs& inputs, const AttentionResults& results,
                   const MlaOptions& options, const Context& context) {
  const MlaProblem problem = describe(inputs, options);
  const ForwardArrays arrays =
      RowArrays(inputs.q, problem.attention, problem.v_dim()).results(results);
  checked_backend(problem, context)->run(problem, arrays);
}

std::string explain_mla(const MlaInputs& inputs, const MlaOptions& options,
                        const Context& context) {
  return explanation(describe(inputs, options), context);
}

void mla_decode(const TensorView& q, const LatentCache& cache, const AttentionResults& results,
                const MlaDecodeOptions& options, const Context& context) {
  const CacheProblem problem = describe(q, cache, options);
  const ForwardArrays arrays = describe_results(results, q, problem);
  checked_backend(problem, context)->run(problem, arrays);
}

std::string explain_mla_decode(const TensorView& q, const LatentCache& cache,
                               const MlaDecodeOptions& options, const Context& context) {
  return explanation(describe(q, cache, options), context);
}

}  // namespace attnkit
