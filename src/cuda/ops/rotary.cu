// A warp turns one row. The rows of the keys follow those of the queries.
#include <algorithm>
#include <climits>

#include "attnkit/error.h"
#include "cuda/ops/rotary.h"
#include "cuda/runtime/divisor.h"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {
namespace {

struct RotaryParams {
  RotaryProblem problem;
  Divisor heads[2], tokens[2];
  int query_rows = 0, rows = 0;
};

__global__ void rotary_kernel(const __grid_constant__ RotaryParams params) {
  const RotaryProblem& problem = params.problem;
  for_each_item(std::int64_t{params.rows} * kWarpSize, [&](std::int64_t thread) {
    const auto row = static_cast<int>(thread / kWarpSize);
    const int part = row < params.query_rows ? 0 : 1;
    const int in_part = row - part * params.query_rows, token = in_part / params.heads[part];
    problem.turn<float>(problem.parts[part], token / params.tokens[part],
                        token % params.tokens[part], in_part % params.heads[part], lane_index(),
                        kWarpSize);
  });
  for_each_item(problem.batch, [&](int sequence) { problem.check_length(sequence); });
}

}  // namespace

void rotary_step(const RotaryProblem& problem, Queue& queue) {
  RotaryParams params{problem};
  for (int part : {0, 1}) {
    if (problem.parts[part].dtype == DType::kFloat64) {
      throw Unsupported("the GPU kernels do not take float64");
    }
    params.heads[part] = problem.parts[part].heads;
    params.tokens[part] = problem.parts[part].tokens;
  }
  const std::int64_t query_rows = problem.rows_of(problem.parts[0]);
  const std::int64_t rows = query_rows + problem.rows_of(problem.parts[1]);
  if (rows > INT_MAX) throw Unsupported("the GPU turns fewer than 2^31 rows at once");
  params.query_rows = static_cast<int>(query_rows);
  params.rows = static_cast<int>(rows);
  const std::int64_t threads = std::max<std::int64_t>(rows * kWarpSize, problem.batch);
  queue.launch(rotary_kernel, queue.grid_for(threads), params);
}

}  // namespace attnkit::gpu
