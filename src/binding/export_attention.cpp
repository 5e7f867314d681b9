// Attention and its masks, for Python.
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "attnkit/attention.h"
#include "attnkit/derivatives.h"
#include "binding/exports.h"
#include "core/checks.h"

namespace attnkit::binding {
namespace {

AttentionOptions read_options(Arguments& arguments) {
  AttentionOptions options;
  options.causal = arguments["causal"].flag();
  options.mask = arguments.mask();
  options.scale = arguments["scale"].optional_number();
  options.softcap = arguments["softcap"].optional_number();
  options.alibi_slopes = arguments["alibi_slopes"].optional_tensor();
  options.bias = arguments["bias"].optional_tensor();
  options.sinks = arguments["sinks"].optional_tensor();
  if (const Value p = arguments["dropout_p"]; p.is_given()) options.dropout_p = p.number();
  options.seed = static_cast<std::uint64_t>(arguments["seed"].optional_integer().value_or(0));
  options.seed_offset = arguments["seed_offset"].optional_tensor();
  options.cu_seqlens_q = arguments["cu_seqlens_q"].optional_tensor();
  options.cu_seqlens_k = arguments["cu_seqlens_k"].optional_tensor();
  options.deterministic = arguments["deterministic"].flag();
  options.fp64_arithmetic = arguments["fp64_arithmetic"].flag();
  if (const auto plan = arguments["plan"].optional_tensor()) options.mask_plan = plan->data;
  return options;
}

/// The arguments that every attention function takes.
struct AttentionCall {
  explicit AttentionCall(Arguments& arguments)
      : heads_first(arguments["heads_first"].flag()),
        with_lse_terms(arguments["with_lse_terms"].flag()),
        v_dim(arguments["v_dim"].optional_integer()),
        inputs{rows(arguments["q"]), rows(arguments["k"]), {}},
        options(read_options(arguments)) {
    inputs.v = values(arguments["v"], inputs.k);
    arguments["follows_q"];  // the strides of out already say it
  }

  /// Reads the values or their gradient, which with `v_dim` are the first columns of the `keys`.
  [[nodiscard]] TensorView values(Value own, TensorView keys) const {
    if (!v_dim) return rows(own);
    if (own.optional_tensor()) refuse(own.name, "None with v_dim", "an array");
    if (keys.rank == 0) return keys;
    std::int64_t& width = keys.shape[keys.rank - 1];
    if (*v_dim != width && (*v_dim < 1 || *v_dim > width)) {
      refuse("v_dim", text("a number from 1 to ", width, ", the head dimension of k"),
             text(*v_dim));
    }
    width = *v_dim;
    return keys;
  }

  /// Reads an array that ends with a head dimension.
  [[nodiscard]] TensorView rows(Value value) const {
    TensorView view = value.tensor();
    if (heads_first && view.rank == 4) {
      std::swap(view.shape[1], view.shape[2]);
      std::swap(view.strides[1], view.strides[2]);
    }
    return view;
  }

  [[nodiscard]] OptionalTensor optional_rows(Value value) const {
    return value.optional_tensor() ? OptionalTensor(rows(value)) : std::nullopt;
  }

  [[nodiscard]] AttentionResults results(Arguments& arguments) const {
    const TensorView out = rows(arguments["out"]);
    const OptionalTensor lse = arguments["lse"].optional_tensor();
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

  [[nodiscard]] ResultGradients upstream(Arguments& arguments) const {
    return {rows(arguments["d_out"]), arguments["d_lse"].optional_tensor()};
  }

  [[nodiscard]] InputGradients gradients(Arguments& arguments,
                                         const std::array<std::string_view, 5>& names) const {
    const auto& [q, k, v, bias, sinks] = names;
    const TensorView dk = rows(arguments[k]);
    return {.dq = rows(arguments[q]),
            .dk = dk,
            .dv = values(arguments[v], dk),
            .d_bias = arguments[bias].optional_tensor(),
            .d_sinks = arguments[sinks].optional_tensor()};
  }

  [[nodiscard]] InputTangents tangents(Arguments& arguments) const {
    const OptionalTensor t_k = optional_rows(arguments["t_k"]);
    OptionalTensor t_v = optional_rows(arguments["t_v"]);
    if (v_dim && t_v) refuse("t_v", "None with v_dim", "an array");
    if (v_dim && t_k) {
      Argument("t_k", *t_k).expect_like({"k", inputs.k});
      t_v = values({}, *t_k);
    }
    return {.t_q = optional_rows(arguments["t_q"]),
            .t_k = t_k,
            .t_v = t_v,
            .t_bias = arguments["t_bias"].optional_tensor(),
            .t_sinks = arguments["t_sinks"].optional_tensor()};
  }

  [[nodiscard]] ResultTangents result_tangents(Arguments& arguments) const {
    return {rows(arguments["t_out"]), arguments["t_lse"].tensor()};
  }

  /// Arrays that end with a head dimension are [batch, heads, seq, dim].
  bool heads_first;
  /// lse has a last axis of three: the lse itself, and its terms.
  bool with_lse_terms;
  std::optional<std::int64_t> v_dim;
  AttentionInputs inputs;
  AttentionOptions options;
};

}  // namespace

/// With `keep_plan`, it returns the mask's plan if there is one.
ATTNKIT_EXPORT(attention) {
  const AttentionCall call(arguments);
  AttentionResults results = call.results(arguments);
  results.max_logit = arguments["max_logit"].optional_tensor();
  const Device device = call.inputs.q.device;
  std::optional<FrameworkMemory> plan;
  if (arguments["keep_plan"].flag()) {
    results.keep_mask_plan = [&](std::size_t bytes) { return plan.emplace(device, bytes).data(); };
  }
  attention(call.inputs, results, call.options, arguments.context(device));
  return plan ? plan->release() : TVMFFIAny{};
}

ATTNKIT_EXPORT(attention_backward) {
  const AttentionCall call(arguments);
  const ResultGradients upstream = call.upstream(arguments);
  const InputGradients gradients =
      call.gradients(arguments, {"d_q", "d_k", "d_v", "d_bias", "d_sinks"});
  attention_backward(call.inputs, call.results(arguments), upstream, gradients, call.options,
                     arguments.context(call.inputs.q.device));
  return {};
}

ATTNKIT_EXPORT(attention_jvp) {
  const AttentionCall call(arguments);
  const InputTangents tangents = call.tangents(arguments);
  const ResultTangents result_tangents = call.result_tangents(arguments);
  attention_jvp(call.inputs, call.results(arguments), tangents, result_tangents, call.options,
                arguments.context(call.inputs.q.device));
  return {};
}

ATTNKIT_EXPORT(attention_hvp) {
  const AttentionCall call(arguments);
  const ResultGradients upstream = call.upstream(arguments);
  const InputTangents tangents = call.tangents(arguments);
  const ResultTangents result_tangents = call.result_tangents(arguments);
  const InputGradients products =
      call.gradients(arguments, {"h_q", "h_k", "h_v", "h_bias", "h_sinks"});
  attention_hvp(call.inputs, call.results(arguments), upstream, tangents, result_tangents, products,
                call.options, arguments.context(call.inputs.q.device));
  return {};
}

/// Returns the size of the mask's plan, and makes the plan if it is given the `memory`.
ATTNKIT_EXPORT(plan_mask) {
  const AttentionCall call(arguments);
  if (const OptionalTensor memory = arguments["memory"].optional_tensor()) {
    plan_mask(call.inputs, call.options, memory->data, arguments.context(call.inputs.q.device));
    return {};
  }
  return to_any(static_cast<std::int64_t>(mask_plan_bytes(call.inputs, call.options)));
}

/// With the index of a `gpu`, it answers for outlines of q, k and v as if they were there.
ATTNKIT_EXPORT(explain_attention) {
  AttentionCall call(arguments);
  auto& [q, k, v] = call.inputs;
  if (const auto gpu = arguments["gpu"].optional_integer()) {
    q.device = k.device = v.device = {Device::Kind::kCuda, static_cast<int>(*gpu)};
  }
  return to_any(explain(call.inputs, call.options, arguments.context(q.device)));
}

ATTNKIT_EXPORT(check_mask) {
  arguments.mask();
  return {};
}

}  // namespace attnkit::binding
