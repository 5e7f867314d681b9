#include "attnkit/cache.h"

#include "core/describe.h"
#include "core/dispatch.h"
#include "core/index_checks.h"
#include "core/row_arrays.h"

namespace attnkit {

void attention_with_cache(const CacheInputs& inputs, const KvCache& cache,
                          const AttentionResults& results, const CacheOptions& options,
                          const Context& context) {
  const CacheProblem problem = describe(inputs, cache, options);
  const ForwardArrays arrays = RowArrays(inputs.q, problem.attention).results(results);
  const Backend& backend = backend_for(inputs.q.device);
  check_index_values(problem, backend, context);
  backend.attention_with_cache(problem, arrays, context);
}

std::string explain(const CacheInputs& inputs, const KvCache& cache, const CacheOptions& options,
                    const Context& context) {
  const CacheProblem problem = describe(inputs, cache, options);
  try {
    const Backend& backend = backend_for(inputs.q.device);
    check_index_values(problem, backend, context);
    return backend.explain(problem, context);
  } catch (const Unsupported& reason) {
    return text("unsupported: ", reason.what());
  }
}

}  // namespace attnkit
