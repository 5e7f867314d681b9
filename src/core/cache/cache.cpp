#include "attnkit/cache.h"

#include "core/describe.h"
#include "core/dispatch.h"
#include "core/overlap.h"
#include "core/row_arrays.h"

namespace attnkit {

void attention_with_cache(const CacheInputs& inputs, const KvCache& cache,
                          const AttentionResults& results, const CacheOptions& options,
                          const Context& context) {
  const CacheProblem problem = describe(inputs, cache, options);
  const ForwardArrays arrays = RowArrays(inputs.q, problem.attention).results(results);
  for (const UpdatedArray& updated :
       {UpdatedArray({"k_cache", cache.k}), UpdatedArray({"v_cache", cache.v})}) {
    updated.expect_apart("out", arrays.out);
    updated.expect_apart("lse", arrays.lse);
  }
  checked_backend(problem, context)->run(problem, arrays);
}

std::string explain(const CacheInputs& inputs, const KvCache& cache, const CacheOptions& options,
                    const Context& context) {
  return explanation(describe(inputs, cache, options), context);
}

}  // namespace attnkit
