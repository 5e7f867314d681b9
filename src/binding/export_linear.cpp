// Linear attention, for Python.
#include "attnkit/linear.h"
#include "binding/exports.h"

namespace attnkit::binding {
namespace {

LinearInputs read_inputs(Arguments& arguments) {
  return {arguments["q"].tensor(), arguments["k"].tensor(), arguments["v"].tensor(),
          arguments["slope"].optional_tensor(), arguments["log_gate"].optional_tensor()};
}

LinearOptions read_options(Arguments& arguments) {
  LinearOptions options;
  options.state = arguments["state"].optional_tensor();
  options.cu_seqlens = arguments["cu_seqlens"].optional_tensor();
  options.scale = arguments["scale"].number();
  arguments["keeps_blocks"];  // The presence of block_states says the same.
  return options;
}

}  // namespace

ATTNKIT_EXPORT(linear_attention) {
  const LinearInputs inputs = read_inputs(arguments);
  const LinearResults results{arguments["out"].tensor(), arguments["final_state"].tensor(),
                              arguments["block_states"].optional_tensor()};
  linear_attention(inputs, results, read_options(arguments), arguments.context(inputs.q.device));
  return {};
}

ATTNKIT_EXPORT(linear_attention_backward) {
  const LinearInputs inputs = read_inputs(arguments);
  const LinearResultGradients upstream{arguments["d_out"].tensor(),
                                       arguments["d_final_state"].optional_tensor()};
  LinearInputGradients gradients{arguments["d_q"].tensor(), arguments["d_k"].tensor(),
                                 arguments["d_v"].tensor()};
  gradients.d_slope = arguments["d_slope"].optional_tensor();
  gradients.d_log_gate = arguments["d_log_gate"].optional_tensor();
  gradients.d_state = arguments["d_state"].optional_tensor();
  linear_attention_backward(inputs, upstream, gradients, read_options(arguments),
                            arguments.context(inputs.q.device));
  return {};
}

ATTNKIT_EXPORT(explain_linear_attention) {
  const LinearInputs inputs = read_inputs(arguments);
  const LinearOptions options = read_options(arguments);
  return to_any(explain_linear(inputs, options, arguments.context(inputs.q.device)));
}

ATTNKIT_EXPORT(linear_attention_decode) {
  const LinearInputs inputs = read_inputs(arguments);
  const StatePool pool{arguments["states"].tensor(), arguments["slots"].tensor()};
  const LinearDecodeOptions options{arguments["scale"].number()};
  linear_attention_decode(inputs, pool, arguments["out"].tensor(), options,
                          arguments.context(inputs.q.device));
  return {};
}

}  // namespace attnkit::binding
