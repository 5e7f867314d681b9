// Which calls the general kernels take, and how to tell the user.
#include <algorithm>

#include "cuda/decode/decode.h"
#include "cuda/general/attention.h"
#include "cuda/ops/arrays.h"
#include "cuda/schedule/workload.h"

namespace attnkit::gpu::general {
namespace {

std::string layout_note(const std::string& name, const TensorView& array) {
  if (has_aligned_rows(array)) return "";
  return "; " + name +
         " is read element by element, as its rows are not contiguous and 16-byte aligned";
}

}  // namespace

std::optional<std::string> obstacle(const AttentionProblem& problem, const DeviceInfo& device) {
  constexpr int kOldestMajor = 8;
  if (device.major < kOldestMajor) {
    return "the GPU kernels need compute capability 8.0 or later, and this GPU has " +
           std::to_string(device.major) + "." + std::to_string(device.minor);
  }
  if (problem.q.dtype == DType::kFloat64) {
    return "the GPU kernels take dtype bfloat16, float16 or float32 only";
  }
  if (const int dim = std::max(problem.qk_dim(), problem.v_dim()); dim > kMaxGpuDim) {
    return "the GPU kernels take head dims up to " + std::to_string(kMaxGpuDim) +
           ", and this call has " + std::to_string(dim);
  }
  return std::nullopt;
}

std::string describe(const AttentionProblem& problem, bool with_backward) {
  std::string text = suits_decoding(problem)
                         ? "general decode: forward with the keys split over all blocks"
                         : "general: forward in tiles of 64 x 64";
  if (with_backward) text += ", backward with a pass for each gradient";
  if (!problem.mask.empty()) text += "; the mask's plan picks the tiles";
  text += layout_note("q", problem.q) + layout_note("k", problem.k) + layout_note("v", problem.v);
  if (converts_bias(problem)) text += "; bias is copied to float32 first";
  return text;
}

std::string describe(const CacheProblem& problem) {
  return "general decode: " + describe_split(problem) + layout_note("q", problem.attention.q) +
         layout_note("k_cache", problem.cache.k) + layout_note("v_cache", problem.cache.v);
}

std::string describe(const MlaProblem& problem) {
  std::string text = "general: absorbed latent attention in one launch, with fp32 arithmetic";
  if (!problem.attention.mask.empty()) text += "; the mask's plan picks the tiles";
  return text;
}

}  // namespace attnkit::gpu::general
