// Picks the GPU kernels for a problem, or says why there are none.
#include "core/backend.h"

#include <cstdlib>
#include <optional>
#include <string_view>

#include "attnkit/error.h"
#include "cuda/common/arrays.h"
#include "cuda/common/mask_plan.h"
#include "cuda/common/merge.h"
#include "cuda/common/packing.h"
#include "cuda/sm90/attention.h"

namespace attnkit {
namespace gpu {
namespace {

std::optional<std::string> obstacle(const AttentionProblem& problem) {
  const char* setting = std::getenv("ATTNKIT_BACKEND");
  const std::string_view forced = setting != nullptr ? setting : "";
  if (forced == "sm80") return "ATTNKIT_BACKEND is sm80, and there are only sm90 kernels so far";
  if (!forced.empty() && forced != "sm90") {
    throw ValueError("ATTNKIT_BACKEND must be sm80 or sm90, but is " + std::string(forced));
  }
  return sm90::obstacle(problem, device_info(problem.q.device.index));
}

void require_kernel(const AttentionProblem& problem) {
  if (const auto reason = obstacle(problem)) throw Unsupported(*reason);
}

void require_kernel(const MergeProblem& problem) {
  if (problem.parts[0].out.dtype == DType::kFloat64) {
    throw Unsupported("the GPU merge takes outs of dtype bfloat16, float16 or float32 only");
  }
}

class CudaBackend final : public Backend {
 public:
  void attention(const AttentionProblem& problem, const ForwardArrays& arrays,
                 const Context& context) const override {
    require_kernel(problem);
    Queue queue(problem.q.device, context);
    sm90::forward(problem, arrays, queue);
  }

  void attention_backward(const AttentionProblem& problem, const BackwardArrays& arrays,
                          const Context& context) const override {
    require_kernel(problem);
    Queue queue(problem.q.device, context);
    sm90::backward(problem, arrays, queue);
  }

  void attention_with_cache(const CacheProblem& problem, const ForwardArrays& arrays,
                            const Context& context) const override {
    require_kernel(problem.attention);
    Queue queue(problem.attention.q.device, context);
    sm90::decode(problem, arrays, queue);
  }

  [[nodiscard]] std::size_t mask_plan_bytes(const AttentionProblem& problem) const override {
    return gpu::mask_plan_bytes(problem);
  }

  void plan_mask(const AttentionProblem& problem, void* plan,
                 const Context& context) const override {
    require_kernel(problem);
    Queue queue(problem.q.device, context);
    build_mask_plan(problem, prepare_sequences(problem, {}, queue), plan, queue);
  }

  void merge(const MergeProblem& problem, const Partial& merged,
             const Context& context) const override {
    require_kernel(problem);
    Queue queue(merged.out.device, context);
    gpu::merge(problem, merged, queue);
  }

  void merge_backward(const MergeProblem& problem, const Partial& d_merged,
                      std::span<const Partial> d_parts, const Context& context) const override {
    require_kernel(problem);
    Queue queue(d_merged.out.device, context);
    gpu::merge_backward(problem, d_merged, d_parts, queue);
  }

  [[nodiscard]] std::string explain(const AttentionProblem& problem,
                                    const Context& /*context*/) const override {
    const auto reason = obstacle(problem);
    return reason ? "unsupported: " + *reason : sm90::describe(problem);
  }

  [[nodiscard]] std::string explain(const CacheProblem& problem,
                                    const Context& /*context*/) const override {
    const auto reason = obstacle(problem.attention);
    return reason ? "unsupported: " + *reason : sm90::describe(problem);
  }

  [[nodiscard]] std::vector<std::int64_t> read_indices(const TensorView& indices,
                                                       const Context& context) const override {
    Queue queue(indices.device, context);
    return indices_on_host(indices, queue);
  }
};

}  // namespace
}  // namespace gpu

const Backend& cuda_backend() {
  static const gpu::CudaBackend backend;
  return backend;
}

}  // namespace attnkit
