// Attention and its masks, for Python.
#include "attnkit/attention.h"
#include "binding/exports.h"
#include "binding/host.h"

namespace attnkit::binding {
namespace {

/// The arguments that every attention function starts with.
struct AttentionCall {
  explicit AttentionCall(Arguments& arguments)
      : lender(arguments.lender()),
        inputs{arguments.tensor("q"), arguments.tensor("k"), arguments.tensor("v")},
        host(inputs.q.device, lender) {}

  Lender lender;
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

}  // namespace

ATTNKIT_EXPORT(attention)
ATTNKIT_EXPORT(attention_backward)
ATTNKIT_EXPORT(mask_plan_bytes)
ATTNKIT_EXPORT(plan_mask)
ATTNKIT_EXPORT(explain)
ATTNKIT_EXPORT(check_mask)
ATTNKIT_EXPORT(check_mask_fits)

}  // namespace attnkit::binding
