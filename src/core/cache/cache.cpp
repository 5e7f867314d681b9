#include "attnkit/cache.h"

#include "core/cache/checks.h"
#include "core/describe.h"
#include "core/dispatch.h"

namespace attnkit {

void attention_with_cache(const CacheInputs& inputs, const KvCache& cache,
                          const AttentionResults& results, const CacheOptions& options,
                          const Context& context) {
  const CacheProblem problem = describe(inputs, cache, options);
  const ForwardArrays arrays = describe_results(results, inputs.q, problem);
  checked_backend(problem, context)->run(problem, arrays);
}

std::string explain(const CacheInputs& inputs, const KvCache& cache, const CacheOptions& options,
                    const Context& context) {
  return explanation(describe(inputs, cache, options), context);
}

}  // namespace attnkit
