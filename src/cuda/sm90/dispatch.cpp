// Which kernel a problem takes, and how to tell the user.
#include "cuda/ops/arrays.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

template <DType kDType, int kDim, Features kFeatures>
Kernels kernels_for() {
  return {launch_forward<kDType, kDim, kFeatures>, launch_backward<kDType, kDim, kFeatures>,
          launch_decode<kDType, decode_dim(kDim)>};
}

template <DType kDType, int kDim>
Kernels kernels_for(Features features) {
  if (features == Features::kPlain) return kernels_for<kDType, kDim, Features::kPlain>();
  if (features == Features::kMasked) return kernels_for<kDType, kDim, Features::kMasked>();
  return kernels_for<kDType, kDim, Features::kModified>();
}

template <DType kDType>
Kernels kernels_for(int dim, Features features) {
  if (dim == 64) return kernels_for<kDType, 64>(features);
  if (dim == 192) return kernels_for<kDType, 192>(features);
  return dim == 128 ? kernels_for<kDType, 128>(features) : kernels_for<kDType, 256>(features);
}

std::string copy_note(const std::string& name, const TensorView& array) {
  if (has_aligned_rows(array)) return "";
  return "; " + name + " is copied first, as its rows are not contiguous and 16-byte aligned";
}

std::optional<std::string> obstacle_for_any_shape(const AttentionProblem& problem,
                                                  const DeviceInfo& device) {
  if (device.major != 9 || device.minor != 0) {
    return "the tuned kernels need compute capability 9.0 (H100, H200), and this GPU has " +
           std::to_string(device.major) + "." + std::to_string(device.minor);
  }
  if (problem.q.dtype != DType::kFloat16 && problem.q.dtype != DType::kBFloat16) {
    return "the tuned kernels take dtype bfloat16 or float16 only";
  }
  return std::nullopt;
}

/// Rows are copied 16 bytes at a time.
bool has_tuned_dims(const AttentionProblem& problem, DType stored = DType::kFloat16) {
  const auto fits = [&](int dim) { return dim <= kWidestDim && dim * size_of(stored) % 16 == 0; };
  return fits(problem.qk_dim()) && fits(problem.v_dim());
}

std::string padding_note(const AttentionProblem& problem, int dim) {
  if (problem.qk_dim() == dim && problem.v_dim() == value_dim(dim)) return "";
  return "; the head dims are padded to " + std::to_string(dim) + " and " +
         std::to_string(value_dim(dim));
}

std::string dims_of(const AttentionProblem& problem) {
  return ", but q has " + std::to_string(problem.qk_dim()) + " and v has " +
         std::to_string(problem.v_dim());
}

}  // namespace

Kernels kernels_for(const AttentionProblem& problem) {
  return problem.q.dtype == DType::kFloat16
             ? kernels_for<DType::kFloat16>(kernel_dim(problem), features_of(problem))
             : kernels_for<DType::kBFloat16>(kernel_dim(problem), features_of(problem));
}

std::optional<std::string> obstacle(const AttentionProblem& problem, Direction direction,
                                    const DeviceInfo& device) {
  if (auto reason = obstacle_for_any_shape(problem, device)) return reason;
  const bool decodes_latents = direction == Direction::kForward && has_few_queries(problem) &&
                               is_latent(problem, problem.k, problem.v);
  if (decodes_latents || has_tuned_dims(problem)) return std::nullopt;
  return "the tuned kernels take head dims up to 256 that are multiples of 8" + dims_of(problem);
}

std::optional<std::string> obstacle(const CacheProblem& problem, const DeviceInfo& device) {
  const AttentionProblem& attention = problem.attention;
  if (auto reason = obstacle_for_any_shape(attention, device)) return reason;
  if (has_tuned_dims(attention, problem.cache.k.dtype)) return std::nullopt;
  if (attention.qk_dim() != kLatentWidth) {
    return "the tuned kernels decode at head dims up to 256 that are multiples of 16 bytes, or "
           "from latents of 512 + 64" +
           dims_of(attention);
  }
  if (is_latent(attention, problem.cache.k, problem.cache.v) && !problem.new_k) return std::nullopt;
  return "the latent kernel takes a cache of rank 512 with contiguous, 16-byte aligned rows and a "
         "positive scale, and no appending, packing, planned mask or score modifiers";
}

std::optional<std::string> obstacle(const LinearProblem& problem, const DeviceInfo& device) {
  const AttentionProblem& attention = problem.attention;
  if (auto reason = obstacle_for_any_shape(attention, device)) return reason;
  const auto tuned = [](int dim) { return dim == 64 || dim == 128; };
  if (tuned(attention.qk_dim()) && tuned(attention.v_dim())) return std::nullopt;
  return "the tuned scan takes head dims 64 and 128" + dims_of(attention);
}

std::string describe(const AttentionProblem& problem) {
  if (!has_tuned_dims(problem)) {
    return "sm90 latent decode: forward with the keys split over all blocks" +
           copy_note("q", problem.q);
  }
  const Features features = features_of(problem);
  const int dim = kernel_dim(problem);
  const ForwardTuning forward = forward_tuning(dim, features);
  std::string text = has_few_queries(problem)
                         ? "sm90 decode: forward with the keys split over all blocks"
                         : "sm90: forward in tiles of " + std::to_string(forward.queries()) +
                               " x " + std::to_string(forward.keys);
  constexpr std::array kPasses{"one pass", "two passes", "three passes"};
  text += std::string(", backward in ") + kPasses.at(backward_tuning(dim, features).pass_count - 1);
  text += padding_note(problem, has_few_queries(problem) ? decode_dim(dim) : dim);
  if (!problem.mask.empty()) text += "; the mask's plan picks the tiles";
  if (features == Features::kModified) {
    text += problem.modifies_scores() ? "; score modifiers take a slower variant"
                                      : "; a scale of 0 or less takes a slower variant";
  }
  text += copy_note("q", problem.q) + copy_note("k", problem.k) + copy_note("v", problem.v);
  if (converts_bias(problem)) text += "; bias is copied to float32 first";
  return text;
}

std::string describe(const CacheProblem& problem) {
  const bool latent = !has_tuned_dims(problem.attention);
  std::string text = (latent ? "sm90 latent decode: " : "sm90 decode: ") + describe_split(problem);
  if (!latent) text += padding_note(problem.attention, decode_dim(kernel_dim(problem.attention)));
  if (latent && problem.cache.block_table && problem.cache.k.shape[1] % kShortestRun != 0) {
    text += "; pages of a multiple of 8 tokens are faster";
  }
  return text + copy_note("q", problem.attention.q) + copy_note("all of k_cache", problem.cache.k) +
         copy_note("all of v_cache", problem.cache.v);
}

std::string describe(const LinearProblem& problem) {
  const AttentionProblem& of = problem.attention;
  return "sm90: a scan in chunks of " + std::to_string(linear::kChunkTokens) + " tokens" +
         copy_note("q", of.q) + copy_note("k", of.k) + copy_note("v", of.v);
}

}  // namespace attnkit::gpu::sm90
