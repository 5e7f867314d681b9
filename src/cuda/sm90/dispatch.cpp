// Which kernel a problem takes, and how to tell the user.
#include "cuda/common/arrays.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

template <DType kDType, int kDim, Features kFeatures>
constexpr Kernels kKernels{launch_forward<kDType, kDim, kFeatures>,
                           launch_backward<kDType, kDim, kFeatures>};

template <DType kDType, int kDim>
Kernels kernels_for(Features features) {
  if (features == Features::kPlain) return kKernels<kDType, kDim, Features::kPlain>;
  if (features == Features::kMasked) return kKernels<kDType, kDim, Features::kMasked>;
  return kKernels<kDType, kDim, Features::kModified>;
}

template <DType kDType>
Kernels kernels_for(int dim, Features features) {
  if (dim == 64) return kernels_for<kDType, 64>(features);
  return dim == 128 ? kernels_for<kDType, 128>(features) : kernels_for<kDType, 256>(features);
}

}  // namespace

Kernels kernels_for(const AttentionProblem& problem) {
  return problem.q.dtype == DType::kFloat16
             ? kernels_for<DType::kFloat16>(problem.qk_dim(), features_of(problem))
             : kernels_for<DType::kBFloat16>(problem.qk_dim(), features_of(problem));
}

std::optional<std::string> obstacle(const AttentionProblem& problem, const DeviceInfo& device) {
  if (device.major != 9 || device.minor != 0) {
    return "the GPU kernels need compute capability 9.0 (H100, H200), and this GPU has " +
           std::to_string(device.major) + "." + std::to_string(device.minor);
  }
  if (problem.q.dtype != DType::kFloat16 && problem.q.dtype != DType::kBFloat16) {
    return "the GPU kernels take q, k and v of dtype bfloat16 or float16 only";
  }
  const int dim = problem.qk_dim();
  if ((dim != 64 && dim != 128 && dim != 256) || problem.v_dim() != dim) {
    return "the GPU kernels take head dims 64, 128 and 256, the same for q and v, but q has " +
           std::to_string(dim) + " and v has " + std::to_string(problem.v_dim());
  }
  return std::nullopt;
}

std::string describe(const AttentionProblem& problem) {
  const Features features = features_of(problem);
  const ForwardTuning forward = forward_tuning(problem.qk_dim(), features);
  const bool fused = backward_tuning(problem.qk_dim(), features).fused;
  std::string text = "sm90: forward in tiles of " + std::to_string(forward.queries()) + " x " +
                     std::to_string(forward.keys) + ", backward in " +
                     (fused ? "one pass" : "three passes");
  if (!problem.mask.empty()) text += "; the mask's plan picks the tiles";
  if (features == Features::kModified) {
    text += problem.modifies_scores() ? "; score modifiers take the slower general kernel"
                                      : "; a scale of 0 or less takes the slower general kernel";
  }
  for (const auto& [name, array] :
       {std::pair{"q", &problem.q}, {"k", &problem.k}, {"v", &problem.v}}) {
    if (has_aligned_rows(*array)) continue;
    text += std::string("; ") + name + " is copied first, as its rows are not 16-byte aligned runs";
  }
  if (converts_bias(problem)) text += "; bias is copied to float32 first";
  return text;
}

}  // namespace attnkit::gpu::sm90
