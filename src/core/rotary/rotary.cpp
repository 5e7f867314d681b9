#include "core/rotary/rotary.h"

#include <algorithm>

#include "core/dispatch.h"
#include "core/layout.h"

namespace attnkit {
namespace {

void expect_contiguous(const Argument& result) {
  const TensorView& view = result.view();
  if (view.elements() > 0 && broadcasting(view).strides != broadcasting(packed(view)).strides) {
    refuse(result.name(), "a contiguous array", "a strided one");
  }
}

RotaryProblem::Part describe_part(const Argument& tokens, const Argument& result, bool advances) {
  expect_layout(tokens, false);
  result.expect_like(tokens);
  expect_contiguous(result);
  const TensorView& view = tokens.view();
  return {.from = view.data,
          .strides = {view.strides[0], view.strides[1], view.strides[2], view.strides[3]},
          .to = result.view().data,
          .dtype = view.dtype,
          .tokens = static_cast<int>(extent(tokens, kSeqAxis)),
          .heads = static_cast<int>(extent(tokens, kHeadAxis)),
          .advances = advances};
}

RotaryProblem::Table table_of(const TensorView& table) {
  return {table.data, table.dtype, table.strides[0], table.strides[1]};
}

RotaryProblem describe(const RotaryInputs& inputs, const RotaryResults& results,
                       const RotaryOptions& options) {
  const Argument q("q", inputs.q), k = floats_beside(q, "k", inputs.k);
  q.expect_floats();
  RotaryProblem problem;
  problem.parts[0] = describe_part(q, {"turned_q", results.q}, options.queries_advance);
  problem.parts[1] = describe_part(k, {"turned_k", results.k}, true);
  expect_same("batch size", kBatchAxis, k, q);
  expect_same("head dimension", kDimAxis, k, q);
  problem.batch = static_cast<int>(extent(q, kBatchAxis));
  problem.dim = static_cast<int>(extent(q, kDimAxis));

  const Argument cos = floats_beside(q, "rotary_cos", inputs.cos);
  expect_rank(cos, 2, "[positions, rotary_dim / 2]");
  floats_beside(q, "rotary_sin", inputs.sin).expect_shape(shape_of(inputs.cos));
  problem.positions = static_cast<int>(inputs.cos.shape[0]);
  problem.pairs = static_cast<int>(inputs.cos.shape[1]);
  if (problem.positions == 0 || 2 * problem.pairs > problem.dim) {
    cos.refuse_shape(text("at least 1 row and at most dim / 2 = ", problem.dim / 2, " columns"));
  }
  problem.cos = table_of(inputs.cos);
  problem.sin = table_of(inputs.sin);

  const Extents batch = shape_of(inputs.q).first(1);
  indices_beside(q, "cache_seqlens", inputs.lengths).expect_shape(batch, "[batch]");
  const Argument checked = indices_beside(q, "checked_lengths", results.lengths);
  checked.expect_dtype(DType::kInt64);
  checked.expect_shape(batch, "[batch]");
  expect_contiguous(checked);
  problem.lengths = {inputs.lengths.data, inputs.lengths.dtype, inputs.lengths.strides[0]};
  problem.checked_lengths = static_cast<std::int64_t*>(results.lengths.data);

  const int q_steps = options.queries_advance ? problem.parts[0].tokens : 1;
  problem.max_length = problem.positions - std::max(q_steps, problem.parts[1].tokens);
  problem.interleaved = options.interleaved;
  return problem;
}

}  // namespace

void rotary_step(const RotaryInputs& inputs, const RotaryResults& results,
                 const RotaryOptions& options, const Context& context) {
  const RotaryProblem problem = describe(inputs, results, options);
  backend_for(inputs.q.device, context, inputs.q.dtype == DType::kFloat64)->run(problem);
}

}  // namespace attnkit
