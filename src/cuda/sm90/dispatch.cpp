// Which kernel a problem takes, and how to tell the user.
#include "cuda/common/arrays.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

template <DType kDType, int kDim, Features kFeatures>
constexpr Kernels kKernels{launch_forward<kDType, kDim, kFeatures>,
                           launch_backward<kDType, kDim, kFeatures>, launch_decode<kDType, kDim>};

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

std::string copy_note(const std::string& name, const TensorView& array) {
  if (has_aligned_rows(array)) return "";
  return "; " + name + " is copied first, as its rows are not contiguous and 16-byte aligned";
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
  std::string text = has_few_queries(problem)
                         ? "sm90 decode: forward with the keys split over all blocks"
                         : "sm90: forward in tiles of " + std::to_string(forward.queries()) +
                               " x " + std::to_string(forward.keys);
  text += backward_tuning(problem.qk_dim()).fused ? ", backward in one pass"
                                                  : ", backward in three passes";
  if (!problem.mask.empty()) text += "; the mask's plan picks the tiles";
  if (features == Features::kModified) {
    text += problem.modifies_scores() ? "; score modifiers take the slower general kernel"
                                      : "; a scale of 0 or less takes the slower general kernel";
  }
  text += copy_note("q", problem.q) + copy_note("k", problem.k) + copy_note("v", problem.v);
  if (converts_bias(problem)) text += "; bias is copied to float32 first";
  return text;
}

std::string describe(const CacheProblem& problem) {
  std::string text = "sm90 decode: keys split over all blocks";
  if (problem.batch_invariant) text += " at fixed places, which is slower for small batches";
  if (problem.attention.q_len() > kUnitRows && !problem.attention.packing) {
    text += "; attention without a cache is faster for so many queries";
  }
  return text + copy_note("q", problem.attention.q) + copy_note("all of k_cache", problem.cache.k) +
         copy_note("all of v_cache", problem.cache.v);
}

}  // namespace attnkit::gpu::sm90
