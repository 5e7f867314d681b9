// Attention over a KV cache, for Python.
#include "attnkit/cache.h"
#include "binding/exports.h"
#include "binding/host.h"

namespace attnkit::binding {
namespace {

/// The arguments that a function on a KV cache starts with. Its mask comes last.
struct CacheCall {
  explicit CacheCall(Arguments& arguments)
      : lender(arguments.lender()),
        inputs{arguments.tensor("q"), arguments.optional_tensor("k"),
               arguments.optional_tensor("v")},
        cache{arguments.tensor("k_cache"),      arguments.tensor("v_cache"),
              arguments.tensor("cache_lens"),   arguments.optional_tensor("block_table"),
              arguments.cache_scale("k_scale"), arguments.cache_scale("v_scale")},
        host(inputs.q.device, lender) {
    options.alibi_slopes = arguments.optional_tensor("alibi_slopes");
    options.sinks = arguments.optional_tensor("sinks");
    options.cu_seqlens_q = arguments.optional_tensor("cu_seqlens_q");
    options.causal = arguments.flag("causal");
    options.scale = arguments.optional_number("scale");
    options.softcap = arguments.optional_number("softcap");
    options.batch_invariant = arguments.flag("batch_invariant");
  }

  Lender lender;
  CacheInputs inputs;
  KvCache cache;
  HostResources host;
  CacheOptions options;
};

TVMFFIAny call_attention_with_cache(Arguments& arguments) {
  CacheCall call(arguments);
  const AttentionResults results{arguments.tensor("out"), arguments.optional_tensor("lse")};
  call.options.mask = arguments.mask();
  attention_with_cache(call.inputs, call.cache, results, call.options, call.host.context());
  return {};
}

TVMFFIAny call_explain_with_cache(Arguments& arguments) {
  CacheCall call(arguments);
  call.options.mask = arguments.mask();
  return to_any(explain(call.inputs, call.cache, call.options, call.host.context()));
}

}  // namespace

ATTNKIT_EXPORT(attention_with_cache)
ATTNKIT_EXPORT(explain_with_cache)

}  // namespace attnkit::binding
