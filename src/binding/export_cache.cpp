// Attention over a KV cache and writes to one, for Python.
#include "attnkit/cache.h"
#include "binding/exports.h"

namespace attnkit::binding {
namespace {

/// The arguments that every function on a KV cache takes.
struct CacheCall {
  explicit CacheCall(Arguments& arguments)
      : inputs{arguments["q"].tensor(), arguments["k"].optional_tensor(),
               arguments["v"].optional_tensor()},
        cache{arguments["k_cache"].tensor(),      arguments["v_cache"].tensor(),
              arguments["cache_lens"].tensor(),   arguments["block_table"].optional_tensor(),
              arguments["k_scale"].cache_scale(), arguments["v_scale"].cache_scale()} {
    options.alibi_slopes = arguments["alibi_slopes"].optional_tensor();
    options.sinks = arguments["sinks"].optional_tensor();
    options.cu_seqlens_q = arguments["cu_seqlens_q"].optional_tensor();
    options.causal = arguments["causal"].flag();
    options.scale = arguments["scale"].optional_number();
    options.softcap = arguments["softcap"].optional_number();
    options.batch_invariant = arguments["batch_invariant"].flag();
    options.mask = arguments.mask();
  }

  CacheInputs inputs;
  KvCache cache;
  CacheOptions options;
};

}  // namespace

ATTNKIT_EXPORT(attention_with_cache) {
  const auto [inputs, cache, options] = CacheCall(arguments);
  const AttentionResults results{arguments["out"].tensor(), arguments["lse"].optional_tensor()};
  attention_with_cache(inputs, cache, results, options, arguments.context(inputs.q.device));
  return {};
}

ATTNKIT_EXPORT(explain_attention_with_cache) {
  const auto [inputs, cache, options] = CacheCall(arguments);
  return to_any(explain(inputs, cache, options, arguments.context(inputs.q.device)));
}

ATTNKIT_EXPORT(write_cache) {
  const WrittenCache cache{arguments["k_cache"].tensor(), arguments["v_cache"].optional_tensor(),
                           arguments["k_scale"].cache_scale(), arguments["v_scale"].cache_scale()};
  const SlotTokens tokens{arguments["k"].tensor(), arguments["v"].optional_tensor(),
                          arguments["slots"].tensor()};
  write_cache(cache, tokens, arguments.context(cache.k.device));
  return {};
}

}  // namespace attnkit::binding
