// The GPU backend: each operation launches the kernel that dispatch picks for it.
#include "core/backend.h"

#include "core/checks.h"
#include "cuda/attention.h"
#include "cuda/dispatch.h"
#include "cuda/linear/attention.h"
#include "cuda/ops/arrays.h"
#include "cuda/ops/cache_write.h"
#include "cuda/ops/merge.h"
#include "cuda/ops/rotary.h"
#include "cuda/runtime/advice.h"

namespace attnkit {
namespace gpu {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Context& context, Device device)
      : info_(device_info(device.index)), queue_(device, context) {}

  void run(const AttentionProblem& problem, const ForwardArrays& arrays) override {
    const auto forward = launch_for<Forward>({problem});
    if (arrays.out.elements() > 0) forward(problem, arrays, queue_);
  }

  void run(const AttentionProblem& problem, const BackwardArrays& arrays) override {
    run_backward(problem, arrays, queue_);
  }

  void run(const AttentionProblem& /*problem*/, const JvpArrays& /*arrays*/) override {
    throw Unsupported("attention has no forward-mode derivatives on a GPU, only on the CPU");
  }

  void run(const AttentionProblem& /*problem*/, const HvpArrays& /*arrays*/) override {
    throw Unsupported("attention has no second derivatives on a GPU, only on the CPU");
  }

  void run(const CacheProblem& problem, const ForwardArrays& arrays) override {
    const Call call{problem.attention, &problem};
    if (is_gathered(problem)) return launch_for<CacheGather>(call)(problem, arrays, queue_);
    decode_with(launch_for<DecodePlanner>(call), problem, arrays, queue_);
  }

  void run(const CacheWriteProblem& problem) override { write_cache(problem, queue_); }

  void run(const MlaProblem& problem, const ForwardArrays& arrays) override {
    launch_for<LatentForward>({problem.attention})(problem, arrays, queue_);
  }

  void run(const LinearProblem& problem, const LinearArrays& arrays) override {
    linear::forward(scanner_for(problem), problem, arrays, queue_);
  }

  void run(const LinearProblem& problem, const LinearBackwardArrays& arrays) override {
    linear::backward(scanner_for(problem), problem, arrays, queue_);
  }

  void run(const LinearStepProblem& problem, const TensorView& out) override {
    const Kernel& kernel = Dispatch::of<LinearStep>({problem.attention}, info_).best();
    std::get<LinearStep>(kernel.launch)(problem, out, queue_);
  }

  void run(const RotaryProblem& problem) override { rotary_step(problem, queue_); }

  void run(const TopKeysProblem& problem, const TensorView& out) override {
    launch_for<TopKeys>({problem.attention})(problem, out, queue_);
  }

  void plan_mask(const AttentionProblem& problem) override {
    launch_for<Forward>({problem});  // only to refuse
    selecting_program_for(problem, queue_);
  }

  void merge(std::span<const Partial> parts, const Partial& merged) override {
    gpu::merge(parts, merged, queue_);
  }

  void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                      std::span<const Partial> d_parts) override {
    gpu::merge_backward(parts, d_merged, d_parts, queue_);
  }

  [[nodiscard]] std::string explain(const AttentionProblem& problem) const override {
    return Dispatch::of<Forward>({problem}, info_).explain();
  }

  [[nodiscard]] std::string explain(const CacheProblem& problem) const override {
    const Call call{problem.attention, &problem};
    if (is_gathered(problem)) return Dispatch::of<CacheGather>(call, info_).explain();
    return Dispatch::of<DecodePlanner>(call, info_).explain();
  }

  [[nodiscard]] std::string explain(const MlaProblem& problem) const override {
    return Dispatch::of<LatentForward>({problem.attention}, info_).explain();
  }

  [[nodiscard]] std::string explain(const LinearProblem& problem) const override {
    return Dispatch::of<LinearScanner>(Call::of(problem), info_).explain();
  }

  [[nodiscard]] std::string explain(const TopKeysProblem& problem) const override {
    return Dispatch::of<TopKeys>({problem.attention}, info_).explain();
  }

  [[nodiscard]] std::vector<std::int64_t> read_indices(const TensorView& indices) override {
    return indices_on_host(indices, queue_);
  }

  void copy_bytes(void* to, const void* from, std::size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, queue_.stream()), "copying");
  }

 private:
  static bool is_gathered(const CacheProblem& problem) {
    return problem.attention.selects() || problem.scaled_rows;
  }

  template <class Launch>
  Launch launch_for(const Call& call) {
    return std::get<Launch>(Dispatch::of<Launch>(call, info_).choose().launch);
  }

  linear::Scanner scanner_for(const LinearProblem& problem) {
    return launch_for<LinearScanner>(Call::of(problem))(problem);
  }

  const DeviceInfo& info_;
  Queue queue_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<Backend> cuda_backend(const Context& context, Device device) {
  return std::make_unique<gpu::CudaBackend>(context, device);
}

std::string cuda_inventory() {
  const auto versions = gpu::CudaVersions::of_this_process();
  std::string lines =
      text("CUDA\t", gpu::version_text(versions.toolkit), ", with " ATTNKIT_GPU_CODE "\n");
  if (versions.driver > 0)
    lines += text("driver\tfor CUDA ", gpu::version_text(versions.driver), "\n");
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return text(lines, "GPUs\tnone: ", gpu::error_with_advice(status, versions), "\n");
  }
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp device{};
    gpu::check(cudaGetDeviceProperties(&device, index), "querying a GPU");
    lines += text("cuda:", index, "\t", device.name, ", compute capability ", device.major, ".",
                  device.minor, "\n");
  }
  return lines;
}

}  // namespace attnkit
