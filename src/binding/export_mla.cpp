// Latent attention, for Python.
#include <tuple>
#include <utility>

#include "attnkit/mla.h"
#include "binding/exports.h"
#include "binding/host.h"
#include "core/describe.h"
#include "core/row_arrays.h"

namespace attnkit::binding {
namespace {

/// The arguments that a function of latent attention starts with. Its mask comes last.
struct MlaCall {
  explicit MlaCall(Arguments& arguments)
      : lender(arguments.lender()),
        inputs{arguments.tensor("q"),
               arguments.tensor("kv_latent"),
               arguments.tensor("w_up_k"),
               arguments.tensor("w_up_v"),
               arguments.optional_tensor("q_rope"),
               arguments.optional_tensor("k_rope")},
        host(inputs.q.device, lender) {
    options.cu_seqlens_q = arguments.optional_tensor("cu_seqlens_q");
    options.cu_seqlens_k = arguments.optional_tensor("cu_seqlens_k");
    options.causal = arguments.flag("causal");
    options.scale = arguments.optional_number("scale");
  }

  Lender lender;
  MlaInputs inputs;
  HostResources host;
  MlaOptions options;
};

/// The arguments that a function on a latent cache starts with.
struct MlaDecodeCall {
  explicit MlaDecodeCall(Arguments& arguments)
      : lender(arguments.lender()),
        q(arguments.tensor("q")),
        cache{.tokens = arguments.tensor("cache"), .lengths = arguments.tensor("cache_lens")},
        host(q.device, lender) {
    cache.block_table = arguments.optional_tensor("block_table");
    cache.rank = arguments.integer("rank");
    options.scale = arguments.number("scale");
    options.causal = arguments.flag("causal");
  }

  Lender lender;
  TensorView q;
  LatentCache cache;
  HostResources host;
  MlaDecodeOptions options;
};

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

}  // namespace

ATTNKIT_EXPORT(mla_attention)
ATTNKIT_EXPORT(explain_mla)
ATTNKIT_EXPORT(check_mla)
ATTNKIT_EXPORT(check_mla_backward)
ATTNKIT_EXPORT(mla_decode)
ATTNKIT_EXPORT(explain_mla_decode)

}  // namespace attnkit::binding
