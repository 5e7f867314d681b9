#include "attnkit/mla.h"

#include "core/describe.h"
#include "core/dispatch.h"
#include "core/index_checks.h"
#include "core/row_arrays.h"

namespace attnkit {

void mla_attention(const MlaInputs& inputs, const AttentionResults& results,
                   const MlaOptions& options, const Context& context) {
  const MlaProblem problem = describe(inputs, options);
  const ForwardArrays arrays =
      RowArrays(inputs.q, problem.attention, problem.v_dim()).results(results);
  const Backend& backend = backend_for(inputs.q.device);
  check_index_values(problem.attention, backend, context);
  backend.mla_attention(problem, arrays, context);
}

std::string explain_mla(const MlaInputs& inputs, const MlaOptions& options,
                        const Context& context) {
  const MlaProblem problem = describe(inputs, options);
  try {
    const Backend& backend = backend_for(inputs.q.device);
    check_index_values(problem.attention, backend, context);
    return backend.explain(problem, context);
  } catch (const Unsupported& reason) {
    return text("unsupported: ", reason.what());
  }
}

void mla_decode(const TensorView& q, const LatentCache& cache, const AttentionResults& results,
                const MlaDecodeOptions& options, const Context& context) {
  const CacheProblem problem = describe(q, cache, options);
  const ForwardArrays arrays = RowArrays(q, problem.attention).results(results);
  const Backend& backend = backend_for(q.device);
  check_index_values(problem, backend, context);
  backend.attention_with_cache(problem, arrays, context);
}

std::string explain_mla_decode(const TensorView& q, const LatentCache& cache,
                               const MlaDecodeOptions& options, const Context& context) {
  const CacheProblem problem = describe(q, cache, options);
  try {
    const Backend& backend = backend_for(q.device);
    check_index_values(problem, backend, context);
    return backend.explain(problem, context);
  } catch (const Unsupported& reason) {
    return text("unsupported: ", reason.what());
  }
}

}  // namespace attnkit
