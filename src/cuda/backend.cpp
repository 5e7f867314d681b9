// Picks the GPU kernels for a problem, or says why there are none.
#include "core/backend.h"

#include <cstdlib>
#include <optional>
#include <string_view>
#include <utility>

#include "attnkit/error.h"
#include "core/checks.h"
#include "cuda/decode/decode.h"
#include "cuda/general/attention.h"
#include "cuda/linear/decay/attention.h"
#include "cuda/ops/arrays.h"
#include "cuda/ops/mask_plan.h"
#include "cuda/ops/merge.h"
#include "cuda/sm80/attention.h"
#include "cuda/sm90/attention.h"
#include "cuda/softmax/backward.h"

namespace attnkit {
namespace gpu {
namespace {

using Reason = std::optional<std::string>;
using sm90::Direction;

const DeviceInfo& device_of(const AttentionProblem& problem) {
  return device_info(problem.q.device.index);
}

void require_kernel(const AttentionProblem& problem) {
  if (const Reason reason = general::obstacle(problem, device_of(problem))) {
    throw Unsupported(*reason);
  }
}

/// Nothing if a call takes the Hopper kernels. Throws if it can take no kernel.
Reason why_not_sm90(const AttentionProblem& problem, Reason tuned_obstacle) {
  const char* setting = std::getenv("ATTNKIT_BACKEND");
  const std::string_view forced = setting != nullptr ? setting : "";
  if (!forced.empty() && forced != "sm80" && forced != "sm90") {
    throw ValueError("ATTNKIT_BACKEND must be sm80 or sm90, but is " + std::string(forced));
  }
  require_kernel(problem);
  if (forced == "sm80") return "ATTNKIT_BACKEND is sm80";
  if (forced == "sm90" && tuned_obstacle) {
    throw Unsupported("ATTNKIT_BACKEND is sm90, and " + *tuned_obstacle);
  }
  return tuned_obstacle;
}

Reason why_not_sm90(const AttentionProblem& problem, Direction direction) {
  return why_not_sm90(problem, sm90::obstacle(problem, direction, device_of(problem)));
}

Reason why_not_sm90(const CacheProblem& problem) {
  return why_not_sm90(problem.attention, sm90::obstacle(problem, device_of(problem.attention)));
}

Reason why_not_sm90(const MlaProblem& problem) {
  return why_not_sm90(problem.attention, "no tuned kernel fuses the projections");
}

Reason why_not_sm90(const LinearProblem& problem) {
  return why_not_sm90(problem.attention, sm90::obstacle(problem, device_of(problem.attention)));
}

Forward forward_for(const AttentionProblem& problem) {
  if (!why_not_sm90(problem, Direction::kForward)) {
    return sm90::has_few_queries(problem) ? sm90::forward_few_queries : sm90::forward;
  }
  if (!sm80::forward_obstacle(problem)) return sm80::forward;
  return suits_decoding(problem) ? general::forward_few_queries : general::forward;
}

/// A backward, and the forward whose scores round as its own do.
struct Family {
  Forward forward;
  void (*backward)(const AttentionProblem&, const BackwardArrays&, Queue&);
};

Family backward_family_for(const AttentionProblem& problem) {
  if (!why_not_sm90(problem, Direction::kBackward)) return {sm90::forward, sm90::backward};
  if (!sm80::backward_obstacle(problem)) return {sm80::forward, sm80::backward};
  return {general::forward, general::backward};
}

linear::Scanner scanner_for(const LinearProblem& problem) {
  return why_not_sm90(problem) ? linear::kRecurrence : sm90::linear_scanner(problem.attention);
}

std::string with_reason(const std::string& description, const std::string& reason) {
  return description + "; not sm90, because " + reason;
}

std::string describe_portable(const AttentionProblem& problem) {
  const Reason forward = sm80::forward_obstacle(problem);
  const Reason backward = sm80::backward_obstacle(problem);
  if (!forward) {
    return sm80::describe(problem) +
           (backward ? "; the backward is general, because sm80 " + *backward : "");
  }
  return general::describe(problem, /*with_backward=*/backward.has_value()) +
         "; not sm80, because sm80 " + *forward + (backward ? "" : "; the backward is sm80");
}

void require_kernel(const MergeProblem& problem) {
  if (problem.parts[0].out.dtype == DType::kFloat64) {
    throw Unsupported("the GPU merge takes outs of dtype bfloat16, float16 or float32 only");
  }
}

std::string list_devices() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return text("GPUs\tnone: ", cudaGetErrorString(status), "\n");
  }
  std::string lines;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp device{};
    check(cudaGetDeviceProperties(&device, index), "querying a GPU");
    lines += text("cuda:", index, "\t", device.name, ", compute capability ", device.major, ".",
                  device.minor, "\n");
  }
  return lines;
}

class CudaBackend final : public Backend {
 public:
  [[nodiscard]] std::string inventory() const override {
    return text("CUDA\t", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10,
                ", tuned kernels for sm_90a, portable ones for compute capability 8.0 and later\n",
                list_devices());
  }

  void attention(const AttentionProblem& problem, const ForwardArrays& arrays,
                 const Context& context) const override {
    const Forward forward = forward_for(problem);
    Queue queue(problem.q.device, context);
    if (arrays.out.elements() > 0) forward(problem, arrays, queue);
  }

  void attention_backward(const AttentionProblem& problem, const BackwardArrays& given,
                          const Context& context) const override {
    const auto [forward, run] = backward_family_for(problem);
    Queue queue(problem.q.device, context);
    BackwardArrays arrays = given;
    arrays.lse_rounds_otherwise = forward != forward_for(problem);
    if (!arrays.lse_terms || arrays.lse_rounds_otherwise) {
      arrays.lse_terms = recover_lse_terms(forward, problem, arrays, queue);
    }
    // Latent attention saves memory by passing k as dk, and v as dv.
    const bool in_place = arrays.dk.data == problem.k.data && problem.k.elements() > 0;
    if (!in_place || (run == sm90::backward && sm90::can_overwrite_keys(problem))) {
      return run(problem, arrays, queue);
    }
    AttentionProblem on_copies = problem;
    for (TensorView* array : {&on_copies.k, &on_copies.v}) {
      const TensorView original = std::exchange(*array, queue.scratch_like(*array, array->dtype));
      copy_or_sum(*array, original, queue);
    }
    run(on_copies, arrays, queue);
  }

  void attention_with_cache(const CacheProblem& problem, const ForwardArrays& arrays,
                            const Context& context) const override {
    const auto run = why_not_sm90(problem) ? general::decode : sm90::decode;
    Queue queue(problem.attention.q.device, context);
    run(problem, arrays, queue);
  }

  void mla_attention(const MlaProblem& problem, const ForwardArrays& arrays,
                     const Context& context) const override {
    why_not_sm90(problem);  // only to refuse
    Queue queue(problem.attention.q.device, context);
    general::latent_forward(problem, arrays, queue);
  }

  void linear_attention(const LinearProblem& problem, const LinearArrays& arrays,
                        const Context& context) const override {
    Queue queue(problem.attention.q.device, context);
    linear::forward(scanner_for(problem), problem, arrays, queue);
  }

  void linear_attention_backward(const LinearProblem& problem, const LinearBackwardArrays& arrays,
                                 const Context& context) const override {
    Queue queue(problem.attention.q.device, context);
    linear::backward(scanner_for(problem), problem, arrays, queue);
  }

  void linear_attention_decode(const LinearStepProblem& problem, const TensorView& out,
                               const Context& context) const override {
    require_kernel(problem.tokens.attention);
    Queue queue(out.device, context);
    linear::step(problem, out, queue);
  }

  void plan_mask(const AttentionProblem& problem, const Context& context) const override {
    require_kernel(problem);
    Queue queue(problem.q.device, context);
    mask_program_for(problem, queue);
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
    if (const Reason reason = why_not_sm90(problem, Direction::kForward)) {
      return with_reason(describe_portable(problem), *reason);
    }
    const Reason reason = sm90::obstacle(problem, Direction::kBackward, device_of(problem));
    return sm90::describe(problem) +
           (reason ? "; the backward is general, because " + *reason : "");
  }

  [[nodiscard]] std::string explain(const CacheProblem& problem,
                                    const Context& /*context*/) const override {
    const Reason reason = why_not_sm90(problem);
    return reason ? with_reason(general::describe(problem), *reason) : sm90::describe(problem);
  }

  [[nodiscard]] std::string explain(const MlaProblem& problem,
                                    const Context& /*context*/) const override {
    return with_reason(general::describe(problem), why_not_sm90(problem).value_or(""));
  }

  [[nodiscard]] std::string explain(const LinearProblem& problem,
                                    const Context& /*context*/) const override {
    const Reason reason = why_not_sm90(problem);
    return reason ? with_reason("general: a scan token by token, in fp32", *reason)
                  : sm90::describe(problem);
  }

  [[nodiscard]] std::vector<std::int64_t> read_indices(const TensorView& indices,
                                                       const Context& context) const override {
    Queue queue(indices.device, context);
    return indices_on_host(indices, queue);
  }

  void copy_bytes(void* to, const void* from, std::size_t bytes, Device device,
                  const Context& context) const override {
    const Queue queue(device, context);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, queue.stream()), "copying");
  }
};

}  // namespace
}  // namespace gpu

const Backend& cuda_backend() {
  static const gpu::CudaBackend backend;
  return backend;
}

}  // namespace attnkit
