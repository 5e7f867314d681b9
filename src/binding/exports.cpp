// The functions that python/attnkit calls. Those that take arrays start with a flag that lends
// them PyTorch's threads.
#include <tvm/ffi/c_api.h>

#include <limits>
#include <new>
#include <tuple>
#include <utility>
#include <vector>

#include "attnkit/attnkit.h"
#include "binding/arguments.h"
#include "binding/host.h"
#include "core/checks.h"
#include "core/describe.h"
#include "core/row_arrays.h"

namespace attnkit::binding {
namespace {

TVMFFIAny to_any(std::int64_t value) {
  TVMFFIAny result{};
  result.type_index = kTVMFFIInt;
  result.v_int64 = value;
  return result;
}

TVMFFIAny to_any(const std::string& value) {
  const TVMFFIByteArray bytes{value.data(), value.size()};
  TVMFFIAny result{};
  if (TVMFFIStringFromByteArray(&bytes, &result) != 0) throw AlreadyRaised{};
  return result;
}

/// The arguments that every attention function starts with.
struct AttentionCall {
  explicit AttentionCall(Arguments& arguments)
      : use_torch_threads(arguments.flag("use_torch_threads")),
        inputs{arguments.tensor("q"), arguments.tensor("k"), arguments.tensor("v")},
        host(inputs.q.device, use_torch_threads) {}

  bool use_torch_threads;
  AttentionInputs inputs;
  HostResources host;
};

/// The arguments that every attention function ends with.
AttentionOptions read_options(Arguments& arguments) {
  AttentionOptions options;
  options.bias = arguments.optional_tensor("bias");
  options.sinks = arguments.optional_tensor("sinks");
  options.alibi_slopes = arguments.optional_tensor("alibi_slopes");
  options.cu_seqlens_q = arguments.optional_tensor("cu_seqlens_q");
  options.cu_seqlens_k = arguments.optional_tensor("cu_seqlens_k");
  options.seed_offset = arguments.optional_tensor("seed_offset");
  options.causal = arguments.flag("causal");
  options.scale = arguments.optional_number("scale");
  options.softcap = arguments.optional_number("softcap");
  options.dropout_p = arguments.number("dropout_p");
  options.seed = static_cast<std::uint64_t>(arguments.integer("seed"));
  options.deterministic = arguments.flag("deterministic");
  options.fp64_arithmetic = arguments.flag("fp64_arithmetic");
  if (const auto plan = arguments.optional_tensor("plan")) options.mask_plan = plan->data;
  options.mask = arguments.mask();
  return options;
}

/// The arguments that a function on a KV cache starts with. Its mask comes last.
struct CacheCall {
  explicit CacheCall(Arguments& arguments)
      : use_torch_threads(arguments.flag("use_torch_threads")),
        inputs{arguments.tensor("q"), arguments.optional_tensor("k"),
               arguments.optional_tensor("v")},
        cache{arguments.tensor("k_cache"),      arguments.tensor("v_cache"),
              arguments.tensor("cache_lens"),   arguments.optional_tensor("block_table"),
              arguments.cache_scale("k_scale"), arguments.cache_scale("v_scale")},
        host(inputs.q.device, use_torch_threads) {
    options.alibi_slopes = arguments.optional_tensor("alibi_slopes");
    options.sinks = arguments.optional_tensor("sinks");
    options.cu_seqlens_q = arguments.optional_tensor("cu_seqlens_q");
    options.causal = arguments.flag("causal");
    options.scale = arguments.optional_number("scale");
    options.softcap = arguments.optional_number("softcap");
    options.batch_invariant = arguments.flag("batch_invariant");
  }

  bool use_torch_threads;
  CacheInputs inputs;
  KvCache cache;
  HostResources host;
  CacheOptions options;
};

/// The arguments that a function of latent attention starts with. Its mask comes last.
struct MlaCall {
  explicit MlaCall(Arguments& arguments)
      : use_torch_threads(arguments.flag("use_torch_threads")),
        inputs{arguments.tensor("q"),
               arguments.tensor("kv_latent"),
               arguments.tensor("w_up_k"),
               arguments.tensor("w_up_v"),
               arguments.optional_tensor("q_rope"),
               arguments.optional_tensor("k_rope")},
        host(inputs.q.device, use_torch_threads) {
    options.cu_seqlens_q = arguments.optional_tensor("cu_seqlens_q");
    options.cu_seqlens_k = arguments.optional_tensor("cu_seqlens_k");
    options.causal = arguments.flag("causal");
    options.scale = arguments.optional_number("scale");
  }

  bool use_torch_threads;
  MlaInputs inputs;
  HostResources host;
  MlaOptions options;
};

/// The arguments that a function on a latent cache starts with.
struct MlaDecodeCall {
  explicit MlaDecodeCall(Arguments& arguments)
      : use_torch_threads(arguments.flag("use_torch_threads")),
        q(arguments.tensor("q")),
        cache{.tokens = arguments.tensor("cache"), .lengths = arguments.tensor("cache_lens")},
        host(q.device, use_torch_threads) {
    cache.block_table = arguments.optional_tensor("block_table");
    cache.rank = arguments.integer("rank");
    options.scale = arguments.number("scale");
    options.causal = arguments.flag("causal");
  }

  bool use_torch_threads;
  TensorView q;
  LatentCache cache;
  HostResources host;
  MlaDecodeOptions options;
};

/// The arguments that a function of linear attention starts with.
struct LinearCall {
  explicit LinearCall(Arguments& arguments)
      : use_torch_threads(arguments.flag("use_torch_threads")),
        inputs{arguments.tensor("q"), arguments.tensor("k"), arguments.tensor("v"),
               arguments.optional_tensor("slope"), arguments.optional_tensor("log_gate")},
        host(inputs.q.device, use_torch_threads) {}

  bool use_torch_threads;
  LinearInputs inputs;
  HostResources host;
};

LinearOptions read_linear_options(Arguments& arguments) {
  LinearOptions options;
  options.state = arguments.optional_tensor("state");
  options.cu_seqlens = arguments.optional_tensor("cu_seqlens");
  options.scale = arguments.number("scale");
  return options;
}

std::vector<Partial> read_partials(Arguments& arguments, std::int64_t count) {
  std::vector<Partial> parts(count);
  for (Partial& part : parts) part.out = arguments.tensor("outs");
  for (Partial& part : parts) part.lse = arguments.tensor("lses");
  return parts;
}

TVMFFIAny call_attention(Arguments& arguments) {
  AttentionCall call(arguments);
  const AttentionResults results{arguments.tensor("out"), arguments.optional_tensor("lse")};
  attention(call.inputs, results, read_options(arguments), call.host.context());
  return {};
}

TVMFFIAny call_attention_backward(Arguments& arguments) {
  AttentionCall call(arguments);
  const AttentionResults results{arguments.tensor("out"), arguments.tensor("lse")};
  const ResultGradients upstream{arguments.tensor("d_out"), arguments.optional_tensor("d_lse")};
  const InputGradients gradients{arguments.tensor("dq"), arguments.tensor("dk"),
                                 arguments.tensor("dv"), arguments.optional_tensor("d_bias"),
                                 arguments.optional_tensor("d_sinks")};
  attention_backward(call.inputs, results, upstream, gradients, read_options(arguments),
                     call.host.context());
  return {};
}

TVMFFIAny call_mask_plan_bytes(Arguments& arguments) {
  AttentionCall call(arguments);
  return to_any(static_cast<std::int64_t>(mask_plan_bytes(call.inputs, read_options(arguments))));
}

TVMFFIAny call_plan_mask(Arguments& arguments) {
  AttentionCall call(arguments);
  void* plan = arguments.tensor("plan").data;
  plan_mask(call.inputs, read_options(arguments), plan, call.host.context());
  return {};
}

TVMFFIAny call_explain(Arguments& arguments) {
  AttentionCall call(arguments);
  return to_any(explain(call.inputs, read_options(arguments), call.host.context()));
}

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

TVMFFIAny call_mla_attention(Arguments& arguments) {
  MlaCall call(arguments);
  const AttentionResults results{arguments.tensor("out"), arguments.optional_tensor("lse")};
  if (const auto plan = arguments.optional_tensor("plan")) call.options.mask_plan = plan->data;
  call.options.mask = arguments.mask();
  mla_attention(call.inputs, results, call.options, call.host.context());
  return {};
}

TVMFFIAny call_explain_mla(Arguments& arguments) {
  MlaCall call(arguments);
  call.options.mask = arguments.mask();
  return to_any(explain_mla(call.inputs, call.options, call.host.context()));
}

/// For the forms of latent attention that Python composes, before it multiplies anything.
TVMFFIAny call_check_mla(Arguments& arguments) {
  MlaCall call(arguments);
  call.options.mask = arguments.mask();
  describe(call.inputs, call.options);
  return {};
}

TVMFFIAny call_check_mla_backward(Arguments& arguments) {
  MlaCall call(arguments);
  const MlaProblem problem = describe(call.inputs, call.options);
  const RowArrays rows(call.inputs.q, problem.attention, problem.v_dim());
  for (const auto& [out, lse] : {std::pair("out", "lse"), std::pair("d_out", "d_lse")}) {
    std::ignore = rows.like_out(out, arguments.tensor(out), Access::kRead);
    std::ignore = rows.like_lse(lse, arguments.optional_tensor(lse), Access::kRead);
  }
  return {};
}

TVMFFIAny call_mla_decode(Arguments& arguments) {
  MlaDecodeCall call(arguments);
  const AttentionResults results{arguments.tensor("out"), arguments.optional_tensor("lse")};
  mla_decode(call.q, call.cache, results, call.options, call.host.context());
  return {};
}

TVMFFIAny call_explain_mla_decode(Arguments& arguments) {
  MlaDecodeCall call(arguments);
  return to_any(explain_mla_decode(call.q, call.cache, call.options, call.host.context()));
}

TVMFFIAny call_linear_attention(Arguments& arguments) {
  LinearCall call(arguments);
  const LinearOptions options = read_linear_options(arguments);
  const LinearResults results{arguments.tensor("out"), arguments.tensor("final_state"),
                              arguments.optional_tensor("block_states")};
  linear_attention(call.inputs, results, options, call.host.context());
  return {};
}

TVMFFIAny call_linear_attention_backward(Arguments& arguments) {
  LinearCall call(arguments);
  const LinearOptions options = read_linear_options(arguments);
  const LinearResultGradients upstream{arguments.tensor("d_out"),
                                       arguments.optional_tensor("d_final_state")};
  LinearInputGradients gradients{arguments.tensor("dq"), arguments.tensor("dk"),
                                 arguments.tensor("dv")};
  gradients.d_slope = arguments.optional_tensor("d_slope");
  gradients.d_log_gate = arguments.optional_tensor("d_log_gate");
  gradients.d_state = arguments.optional_tensor("d_state");
  linear_attention_backward(call.inputs, upstream, gradients, options, call.host.context());
  return {};
}

TVMFFIAny call_explain_linear(Arguments& arguments) {
  LinearCall call(arguments);
  return to_any(explain_linear(call.inputs, read_linear_options(arguments), call.host.context()));
}

TVMFFIAny call_linear_attention_decode(Arguments& arguments) {
  LinearCall call(arguments);
  const StatePool pool{arguments.tensor("states"), arguments.tensor("slots")};
  const LinearDecodeOptions options{arguments.number("scale")};
  linear_attention_decode(call.inputs, pool, arguments.tensor("out"), options, call.host.context());
  return {};
}

TVMFFIAny call_merge(Arguments& arguments) {
  const bool use_torch_threads = arguments.flag("use_torch_threads");
  const std::vector<Partial> parts = read_partials(arguments, arguments.integer("count"));
  const Partial merged{arguments.tensor("out"), arguments.tensor("lse")};
  HostResources host(merged.out.device, use_torch_threads);
  merge(parts, merged, host.context());
  return {};
}

TVMFFIAny call_merge_backward(Arguments& arguments) {
  const bool use_torch_threads = arguments.flag("use_torch_threads");
  const std::int64_t count = arguments.integer("count");
  const std::vector<Partial> parts = read_partials(arguments, count);
  const Partial d_merged{arguments.tensor("d_out"), arguments.tensor("d_lse")};
  HostResources host(d_merged.out.device, use_torch_threads);
  merge_backward(parts, d_merged, read_partials(arguments, count), host.context());
  return {};
}

TVMFFIAny call_check_mask(Arguments& arguments) {
  arguments.mask();
  return {};
}

/// Explaining a call runs all of its checks.
TVMFFIAny call_check_mask_fits(Arguments& arguments) {
  AttentionCall call(arguments);
  explain(call.inputs, {.mask = arguments.mask()}, call.host.context());
  return {};
}

TVMFFIAny call_current_stream(Arguments& arguments) {
  return to_any(reinterpret_cast<std::intptr_t>(current_stream(arguments.tensor("array").device)));
}

TVMFFIAny call_set_num_threads(Arguments& arguments) {
  const std::int64_t count = arguments.integer("count");
  if (count < 0 || count > std::numeric_limits<int>::max()) {
    refuse("count", "a positive number of threads, or 0 for the default", text(count));
  }
  set_num_threads(static_cast<int>(count));
  return {};
}

TVMFFIAny call_num_threads(Arguments& /*arguments*/) { return to_any(num_threads()); }

/// tvm-ffi's shortcut for this collects a native backtrace, which takes seconds beside PyTorch.
void raise_in_python(std::string_view kind, std::string_view message) {
  const TVMFFIByteArray kind_bytes{kind.data(), kind.size()}, no_backtrace{"", 0};
  const TVMFFIByteArray message_bytes{message.data(), message.size()};
  TVMFFIObjectHandle error = nullptr;
  if (TVMFFIErrorCreate(&kind_bytes, &message_bytes, &no_backtrace, &error) != 0) return;
  TVMFFIErrorSetRaised(error);
  TVMFFIObjectDecRef(error);
}

/// Returns tvm-ffi's status, with any exception turned into the Python one of the same meaning.
int guarded(TVMFFIAny (*function)(Arguments&), Arguments arguments, TVMFFIAny* result) {
  try {
    *result = function(arguments);
    return 0;
  } catch (const AlreadyRaised&) {
    return -1;
  } catch (const ValueError& error) {
    raise_in_python("ValueError", error.what());
  } catch (const TypeError& error) {
    raise_in_python("TypeError", error.what());
  } catch (const Unsupported& error) {
    raise_in_python("NotImplementedError", error.what());
  } catch (const std::bad_alloc&) {
    raise_in_python("MemoryError", "attnkit ran out of host memory");
  } catch (const std::exception& error) {
    raise_in_python("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace

// tvm-ffi finds a module's functions by this prefix.
#define ATTNKIT_EXPORT(name)                                                                    \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*module*/, const TVMFFIAny* values, \
                                                     std::int32_t count, TVMFFIAny* result) {   \
    return guarded(call_##name, Arguments({values, values + count}), result);                   \
  }

ATTNKIT_EXPORT(attention)
ATTNKIT_EXPORT(attention_backward)
ATTNKIT_EXPORT(mask_plan_bytes)
ATTNKIT_EXPORT(plan_mask)
ATTNKIT_EXPORT(explain)
ATTNKIT_EXPORT(attention_with_cache)
ATTNKIT_EXPORT(explain_with_cache)
ATTNKIT_EXPORT(mla_attention)
ATTNKIT_EXPORT(explain_mla)
ATTNKIT_EXPORT(check_mla)
ATTNKIT_EXPORT(check_mla_backward)
ATTNKIT_EXPORT(mla_decode)
ATTNKIT_EXPORT(explain_mla_decode)
ATTNKIT_EXPORT(linear_attention)
ATTNKIT_EXPORT(linear_attention_backward)
ATTNKIT_EXPORT(explain_linear)
ATTNKIT_EXPORT(linear_attention_decode)
ATTNKIT_EXPORT(merge)
ATTNKIT_EXPORT(merge_backward)
ATTNKIT_EXPORT(check_mask)
ATTNKIT_EXPORT(check_mask_fits)
ATTNKIT_EXPORT(current_stream)
ATTNKIT_EXPORT(set_num_threads)
ATTNKIT_EXPORT(num_threads)

}  // namespace attnkit::binding
