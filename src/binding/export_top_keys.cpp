// The indexer, for Python.
#include "attnkit/top_keys.h"
#include "binding/exports.h"

namespace attnkit::binding {
namespace {

struct TopKeysCall {
  explicit TopKeysCall(Arguments& arguments)
      : inputs{arguments["q"].tensor(), arguments["k"].tensor(), arguments["weights"].tensor()},
        count(arguments["count"].integer()),
        options{.causal = arguments["causal"].flag(),
                .cu_seqlens_q = arguments["cu_seqlens_q"].optional_tensor(),
                .cu_seqlens_k = arguments["cu_seqlens_k"].optional_tensor()} {}

  TopKeysInputs inputs;
  std::int64_t count;
  TopKeysOptions options;
};

}  // namespace

ATTNKIT_EXPORT(top_keys) {
  const auto [inputs, count, options] = TopKeysCall(arguments);
  const TensorView out = arguments["out"].tensor();
  top_keys(inputs, count, out, options, arguments.context(inputs.q.device));
  return {};
}

ATTNKIT_EXPORT(explain_top_keys) {
  const auto [inputs, count, options] = TopKeysCall(arguments);
  return to_any(explain_top_keys(inputs, count, options, arguments.context(inputs.q.device)));
}

}  // namespace attnkit::binding
