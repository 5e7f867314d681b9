#include "attnkit/top_keys.h"

#include <array>

#include "core/describe.h"
#include "core/dispatch.h"
#include "core/layout.h"

namespace attnkit {
namespace {

TopKeysProblem describe(const TopKeysInputs& inputs, std::int64_t count,
                        const TopKeysOptions& options) {
  const Argument q("q", inputs.q), k("k", inputs.k);
  const bool packed = is_packed(options);
  q.expect_floats();
  expect_layout(q, packed);
  const int token_axes = inputs.q.rank - 2;
  expect_rank(k, token_axes + 1, packed ? "[tokens, dim] with cu_seqlens_q" : "[batch, seq, dim]");
  k.expect_device_of(q);
  k.expect_dtype_of(q);
  expect_same("head dimension", kDimAxis, k, q);
  if (!packed && inputs.k.shape[0] != inputs.q.shape[0]) {
    k.refuse_shape(text("batch size ", inputs.q.shape[0], " like q"));
  }
  floats_beside(q, "weights", inputs.weights)
      .expect_shape(shape_of(inputs.q).first(token_axes + 1),
                    packed ? "[tokens, heads]" : "[batch, seq, heads]");
  if (count < 0 || count > kMaxLength) refuse("count", text("0 to ", kMaxLength), text(count));

  const TensorView keys = with_axis(inputs.k, token_axes);
  TensorView no_values = keys;
  no_values.shape[token_axes - 1] = 0;
  const AttentionOptions band{.causal = options.causal,
                              .cu_seqlens_q = options.cu_seqlens_q,
                              .cu_seqlens_k = options.cu_seqlens_k};
  return {describe_options({inputs.q, keys, no_values}, band, Keys::kGiven),
          with_axis(with_rank(inputs.weights, 3), 3), static_cast<int>(count)};
}

/// As [batch, 1, seq, count].
TensorView describe_out(const Argument& out, const TopKeysProblem& problem) {
  const AttentionProblem& of = problem.attention;
  const bool packed = of.packing.has_value();
  const std::array<std::int64_t, 4> shape{of.batch(), 1, of.q_len(), problem.count};
  out.expect_device_of({"q", of.q});
  out.expect_dtype(DType::kInt32);
  out.expect_shape(Extents(shape).last(packed ? 3 : 4),
                   packed ? "[1, tokens, count]" : "[batch, 1, seq, count]");
  out.expect_writable();
  return with_rank(out.view(), 4);
}

}  // namespace

void top_keys(const TopKeysInputs& inputs, std::int64_t count, const TensorView& out,
              const TopKeysOptions& options, const Context& context) {
  const TopKeysProblem problem = describe(inputs, count, options);
  const TensorView indices = describe_out({"out", out}, problem);
  checked_backend(problem, context)->run(problem, indices);
}

std::string explain_top_keys(const TopKeysInputs& inputs, std::int64_t count,
                             const TopKeysOptions& options, const Context& context) {
  return explanation(describe(inputs, count, options), context);
}

}  // namespace attnkit
