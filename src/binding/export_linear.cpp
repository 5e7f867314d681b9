// Linear attention, for Python.
#include "attnkit/linear.h"
#include "binding/exports.h"
#include "binding/host.h"

namespace attnkit::binding {
namespace {

/// The arguments that a function of linear attention starts with.
struct LinearCall {
  explicit LinearCall(Arguments& arguments)
      : lender(arguments.lender()),
        inputs{arguments.tensor("q"), arguments.tensor("k"), arguments.tensor("v"),
               arguments.optional_tensor("slope"), arguments.optional_tensor("log_gate")},
        host(inputs.q.device, lender) {}

  Lender lender;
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

}  // namespace

ATTNKIT_EXPORT(linear_attention)
ATTNKIT_EXPORT(linear_attention_backward)
ATTNKIT_EXPORT(explain_linear)
ATTNKIT_EXPORT(linear_attention_decode)

}  // namespace attnkit::binding
