// Latent attention, for Python.
#include <tuple>
#include <utility>

#include "attnkit/mla.h"
#include "binding/exports.h"
#include "core/describe.h"
#include "core/row_arrays.h"

namespace attnkit::binding {
namespace {

/// The arguments that every function of latent attention takes.
struct MlaCall {
  explicit MlaCall(Arguments& arguments)
      : inputs{arguments["q"].tensor(),
               arguments["kv_latent"].tensor(),
               arguments["w_up_k"].tensor(),
               arguments["w_up_v"].tensor(),
               arguments["q_rope"].optional_tensor(),
               arguments["k_rope"].optional_tensor()} {
    options.cu_seqlens_q = arguments["cu_seqlens_q"].optional_tensor();
    options.cu_seqlens_k = arguments["cu_seqlens_k"].optional_tensor();
    options.causal = arguments["causal"].flag();
    options.scale = arguments["scale"].optional_number();
    options.mask = arguments.mask();
    if (const auto plan = arguments["plan"].optional_tensor()) options.mask_plan = plan->data;
  }

  MlaInputs inputs;
  MlaOptions options;
};

/// The arguments that every function on a latent cache takes.
struct MlaDecodeCall {
  explicit MlaDecodeCall(Arguments& arguments)
      : q(arguments["q"].tensor()),
        cache{.tokens = arguments["cache"].tensor(), .lengths = arguments["cache_lens"].tensor()} {
    cache.block_table = arguments["block_table"].optional_tensor();
    cache.rank = arguments["rank"].integer();
    cache.scale = arguments["cache_scale"].cache_scale();
    options.scale = arguments["scale"].number();
    options.causal = arguments["causal"].flag();
    options.sinks = arguments["sinks"].optional_tensor();
    options.cu_seqlens_q = arguments["cu_seqlens_q"].optional_tensor();
    options.mask = arguments.mask();
  }

  TensorView q;
  LatentCache cache;
  MlaDecodeOptions options;
};

}  // namespace

ATTNKIT_EXPORT(mla_attention) {
  const auto [inputs, options] = MlaCall(arguments);
  const AttentionResults results{arguments["out"].tensor(), arguments["lse"].optional_tensor()};
  mla_attention(inputs, results, options, arguments.context(inputs.q.device));
  return {};
}

ATTNKIT_EXPORT(explain_mla_attention) {
  const auto [inputs, options] = MlaCall(arguments);
  return to_any(explain_mla(inputs, options, arguments.context(inputs.q.device)));
}

/// For the forms of latent attention that Python composes, before it multiplies anything.
/// For a backward, it also checks the results and their gradients.
ATTNKIT_EXPORT(check_mla) {
  const auto [inputs, options] = MlaCall(arguments);
  const MlaProblem problem = describe(inputs, options);
  const RowArrays rows(inputs.q, problem.attention, problem.v_dim());
  for (const auto& [out, lse] : {std::pair("out", "lse"), std::pair("d_out", "d_lse")}) {
    const OptionalTensor given = arguments[out].optional_tensor();
    if (!given) break;
    std::ignore = rows.like_out(out, *given, Access::kRead);
    std::ignore = rows.like_lse(lse, arguments[lse].optional_tensor(), Access::kRead);
  }
  return {};
}

ATTNKIT_EXPORT(mla_decode) {
  const auto [q, cache, options] = MlaDecodeCall(arguments);
  const AttentionResults results{arguments["out"].tensor(), arguments["lse"].optional_tensor()};
  mla_decode(q, cache, results, options, arguments.context(q.device));
  return {};
}

ATTNKIT_EXPORT(explain_mla_decode) {
  const auto [q, cache, options] = MlaDecodeCall(arguments);
  return to_any(explain_mla_decode(q, cache, options, arguments.context(q.device)));
}

}  // namespace attnkit::binding
