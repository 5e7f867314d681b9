// Which calls the sm80 kernels take, and how to tell the user.
#include "core/checks.h"
#include "cuda/decode/decode.h"
#include "cuda/ops/arrays.h"
#include "cuda/sm80/attention.h"
#include "cuda/sm80/kernels.h"

namespace attnkit::gpu::sm80 {
namespace {

std::optional<std::string> obstacle(const AttentionProblem& problem) {
  const int multiple = 16 / element_bytes(problem);
  const auto suits = [&](int dim) { return dim % multiple == 0 && dim <= kWidestDim; };
  if (!suits(problem.qk_dim()) || !suits(problem.v_dim())) {
    return text("takes head dims that are multiples of ", multiple, " up to ", kWidestDim);
  }
  if (!has_aligned_rows(problem.q) || !has_aligned_rows(problem.k) ||
      !has_aligned_rows(problem.v)) {
    return "takes contiguous, 16-byte aligned rows only";
  }
  if (features_of(problem) == Features::kModified) {
    return "takes no softcap, ALiBi, bias, dropout or scale of 0 or less";
  }
  return std::nullopt;
}

/// The general kernels round scores otherwise, by enough to show in fp32 gradients. So a call in
/// fp32 leaves both passes to them or neither.
std::optional<std::string> obstacle(const AttentionProblem& problem, bool is_forward) {
  if (auto reason = obstacle(problem)) return reason;
  const bool either = problem.q.dtype == DType::kFloat32;
  if ((is_forward || either) && suits_decoding(problem)) {
    return "does not split the keys of so few queries";
  }
  if ((!is_forward || either) && problem.deterministic) return "adds up dq in no fixed order";
  return std::nullopt;
}

}  // namespace

std::optional<std::string> forward_obstacle(const AttentionProblem& problem) {
  return obstacle(problem, /*is_forward=*/true);
}

std::optional<std::string> backward_obstacle(const AttentionProblem& problem) {
  return obstacle(problem, /*is_forward=*/false);
}

std::string describe(const AttentionProblem& problem) {
  const int dim = padded_dim(problem);
  const ForwardTuning tuning = forward_tuning(element_bytes(problem), dim);
  std::string answer = text("sm80: forward in tiles of ", tuning.queries(), " x ", tuning.keys);
  if (!backward_obstacle(problem)) answer += ", backward in one pass";
  if (min_of(problem.qk_dim(), problem.v_dim()) < dim) {
    answer += text("; rows are filled with zeros up to a head dim of ", dim);
  }
  if (!problem.mask.empty()) answer += "; the mask's plan picks the tiles";
  return answer;
}

}  // namespace attnkit::gpu::sm80
