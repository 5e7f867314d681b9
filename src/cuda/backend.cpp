// The GPU backend: each operation launches the kernel that dispatch picks for it.
#include "core/backend.h"

#include <utility>

#include "attnkit/error.h"
#include "core/checks.h"
#include "cuda/dispatch.h"
#include "cuda/linear/decay/attention.h"
#include "cuda/ops/arrays.h"
#include "cuda/ops/merge.h"
#include "cuda/softmax/backward.h"

namespace attnkit {
namespace gpu {
namespace {

template <class Launch>
Dispatch dispatch(const Call& call) {
  return Dispatch::of<Launch>(call, device_info(call.problem.q.device.index));
}

template <class Launch>
Launch launch_for(const Call& call) {
  return std::get<Launch>(dispatch<Launch>(call).choose().launch);
}

linear::Scanner scanner_for(const LinearProblem& problem) {
  return launch_for<LinearScanner>({problem.attention})(problem.attention);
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
    const auto forward = launch_for<Forward>({problem});
    Queue queue(problem.q.device, context);
    if (arrays.out.elements() > 0) forward(problem, arrays, queue);
  }

  void attention_backward(const AttentionProblem& problem, const BackwardArrays& given,
                          const Context& context) const override {
    const Kernel& kernel = dispatch<Backward>({problem}).choose();
    const Dispatch forwards = dispatch<Forward>({problem});
    const auto run = std::get<Backward>(kernel.launch);
    Queue queue(problem.q.device, context);
    if (problem.q.elements() == 0 || problem.sequences() == 0) return clear_gradients(given, queue);
    BackwardArrays arrays = given;
    arrays.lse_rounds_otherwise = forwards.best().name != kernel.name;
    if (!arrays.lse_terms || arrays.lse_rounds_otherwise) {
      const auto forward = std::get<Forward>(forwards.named(kernel.name).launch);
      arrays.lse_terms = recover_lse_terms(forward, problem, arrays, queue);
    }
    // Latent attention saves memory by passing k as dk, and v as dv.
    const bool in_place = arrays.dk.data == problem.k.data && problem.k.elements() > 0;
    if (!in_place || (kernel.can_overwrite_keys != nullptr && kernel.can_overwrite_keys(problem))) {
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
    const auto run = launch_for<Decode>({problem.attention, &problem});
    Queue queue(problem.attention.q.device, context);
    run(problem, arrays, queue);
  }

  void mla_attention(const MlaProblem& problem, const ForwardArrays& arrays,
                     const Context& context) const override {
    const auto run = launch_for<LatentForward>({problem.attention});
    Queue queue(problem.attention.q.device, context);
    run(problem, arrays, queue);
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
    const Kernel& kernel = dispatch<LinearStep>({problem.tokens.attention}).best();
    Queue queue(out.device, context);
    std::get<LinearStep>(kernel.launch)(problem, out, queue);
  }

  void plan_mask(const AttentionProblem& problem, const Context& context) const override {
    launch_for<Forward>({problem});  // only to refuse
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
    return dispatch<Forward>({problem}).explain();
  }

  [[nodiscard]] std::string explain(const CacheProblem& problem,
                                    const Context& /*context*/) const override {
    return dispatch<Decode>({problem.attention, &problem}).explain();
  }

  [[nodiscard]] std::string explain(const MlaProblem& problem,
                                    const Context& /*context*/) const override {
    return dispatch<LatentForward>({problem.attention}).explain();
  }

  [[nodiscard]] std::string explain(const LinearProblem& problem,
                                    const Context& /*context*/) const override {
    return dispatch<LinearScanner>({problem.attention}).explain();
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
