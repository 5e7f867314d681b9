// Attention and its masks, for Python.
#include <optional>
#include <string_view>
#include <utility>

#include "attnkit/attention.h"
#include "binding/exports.h"
#include "binding/host.h"
#include "core/checks.h"

namespace attnkit::binding {
namespace {

/// The arguments that every attention function starts with.
struct AttentionCall {
  explicit AttentionCall(Arguments& arguments)
      : lender(arguments.lender()),
        heads_first(arguments.flag("heads_first")),
        inputs{rows(arguments, "q"), rows(arguments, "k"), rows(arguments, "v")},
        host(inputs.q.device, lender) {}

  /// Reads an array that ends with a head dimension.
  [[nodiscard]] TensorView rows(Arguments& arguments, std::string_view name) const {
    TensorView view = arguments.tensor(name);
    if (heads_first && view.rank == 4) {
      std::swap(view.shape[1], view.shape[2]);
      std::swap(view.strides[1], view.strides[2]);
    }
    return view;
  }

  Lender lender;
  /// Such arrays are [batch, heads, seq, dim].
  bool heads_first;
  AttentionInputs inputs;
  HostResources host;
};

struct Options : AttentionOptions {
  /// Whether lse has a last axis of three: the lse itself, and its terms.
  bool with_lse_terms = false;

  [[nodiscard]] AttentionResults results(const TensorView& out, const OptionalTensor& lse) const {
    if (!lse || !with_lse_terms) return {out, lse};
    const int last = lse->rank - 1;
    if (last < 0 || lse->shape[last] != 3) Argument("lse", *lse).refuse_shape("a last axis of 3");
    TensorView plain = *lse, terms = *lse;
    plain.rank = last;
    terms.shape[last] = 2;
    if (terms.elements() > 0) {
      terms.data = static_cast<char*>(terms.data) + terms.strides[last] * size_of(terms.dtype);
    }
    return {out, plain, terms};
  }
};

/// The arguments that every attention function ends with.
Options read_options(Arguments& arguments) {
  Options options;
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
  options.with_lse_terms = arguments.flag("with_lse_terms");
  if (const auto plan = arguments.optional_tensor("plan")) options.mask_plan = plan->data;
  options.mask = arguments.mask();
  return options;
}

/// Passing the other options, though absent, would cost the commonest call a microsecond. It has an
/// lse only for the backward.
Options read_plain_options(Arguments& arguments) {
  Options options;
  options.causal = arguments.flag("causal");
  options.scale = arguments.optional_number("scale");
  options.deterministic = arguments.flag("deterministic");
  options.with_lse_terms = true;
  options.mask = arguments.mask();
  return options;
}

/// With `keeps_plan` and an lse for a backward, it returns the mask's plan if there is one.
TVMFFIAny attend(Arguments& arguments, Options (*read)(Arguments&), bool keeps_plan) {
  AttentionCall call(arguments);
  const TensorView out = call.rows(arguments, "out");
  const OptionalTensor lse = arguments.optional_tensor("lse");
  const Options options = read(arguments);
  AttentionResults results = options.results(out, lse);
  std::optional<FrameworkMemory> plan;
  if (keeps_plan && lse) {
    results.keep_mask_plan = [&](std::size_t bytes) {
      return plan.emplace(out.device, bytes).data();
    };
  }
  attention(call.inputs, results, options, call.host.context());
  return plan ? plan->release() : TVMFFIAny{};
}

TVMFFIAny call_attention(Arguments& arguments) { return attend(arguments, read_options, false); }

TVMFFIAny call_attention_and_plan(Arguments& arguments) {
  return attend(arguments, read_options, true);
}

TVMFFIAny call_plain_attention(Arguments& arguments) {
  return attend(arguments, read_plain_options, true);
}

TVMFFIAny call_attention_backward(Arguments& arguments) {
  AttentionCall call(arguments);
  const TensorView out = call.rows(arguments, "out"), lse = arguments.tensor("lse");
  const ResultGradients upstream{call.rows(arguments, "d_out"), arguments.optional_tensor("d_lse")};
  const InputGradients gradients{call.rows(arguments, "dq"), call.rows(arguments, "dk"),
                                 call.rows(arguments, "dv"), arguments.optional_tensor("d_bias"),
                                 arguments.optional_tensor("d_sinks")};
  const Options options = read_options(arguments);
  attention_backward(call.inputs, options.results(out, lse), upstream, gradients, options,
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
ATTNKIT_EXPORT(attention_and_plan)
ATTNKIT_EXPORT(plain_attention)
ATTNKIT_EXPORT(attention_backward)
ATTNKIT_EXPORT(mask_plan_bytes)
ATTNKIT_EXPORT(plan_mask)
ATTNKIT_EXPORT(explain)
ATTNKIT_EXPORT(check_mask)
ATTNKIT_EXPORT(check_mask_fits)

}  // namespace attnkit::binding
