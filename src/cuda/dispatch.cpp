#include "cuda/dispatch.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "attnkit/error.h"
#include "core/checks.h"
#include "cuda/ops/arrays.h"

namespace attnkit::gpu {

Dispatch::Dispatch(std::size_t operation, const Call& call, const DeviceInfo& device)
    : operation_(operation), call_(call), device_(device) {
  if (const char* setting = std::getenv("ATTNKIT_BACKEND")) forced_ = setting;
  if (!forced_.empty() && forced_ != "sm80" && forced_ != "sm90") {
    throw ValueError(text("ATTNKIT_BACKEND must be sm80 or sm90, but is ", forced_));
  }
  for (std::size_t at = 0; at < options().size(); ++at) {
    if (options()[at].holds(call)) asked_ |= 1U << at;
  }
}

Dispatch::Obstacle Dispatch::obstacle_of(const Kernel& kernel) const {
  const bool hopper = kernel.is_for_hopper();
  if (hopper && forced_ == "sm80") return Obstacle::kForced;
  if (hopper ? device_.major != 9 || device_.minor != 0 : device_.major < 8) return Obstacle::kGpu;
  if (!kernel.is_built()) return Obstacle::kBuild;
  if (size_of(call_.problem.q.dtype) > (kernel.needs_16_bits ? 2 : 4)) return Obstacle::kDtype;
  if (!kernel.head_dims.holds(call_)) return Obstacle::kHeadDims;
  if ((asked_ & ~kernel.takes) != 0) return Obstacle::kOption;
  if (kernel.only_for.holds != nullptr && !kernel.only_for.holds(call_)) return Obstacle::kRule;
  return Obstacle::kNone;
}

const Kernel& Dispatch::best() const {
  for (const Kernel& kernel : kernels()) {
    if (serves(kernel) && obstacle_of(kernel) == Obstacle::kNone) return kernel;
  }
  throw Unsupported("no GPU kernel fits, not even the general one: " +
                    reason_against("general", false));
}

const Kernel& Dispatch::choose() const {
  const Kernel& kernel = best();
  if (forced_ == "sm90" && !kernel.is_for_hopper()) {
    throw Unsupported("ATTNKIT_BACKEND is sm90, and " + reason_against("sm90", kernel.gathers()));
  }
  return kernel;
}

const Kernel& Dispatch::named(std::string_view name) const {
  return *std::ranges::find_if(
      kernels(), [&](const Kernel& kernel) { return serves(kernel) && kernel.name == name; });
}

/// Speaks for the family's kernel that comes closest.
std::string Dispatch::reason_against(std::string_view family, bool gathering) const {
  const Kernel* closest = nullptr;
  for (const Kernel& kernel : kernels()) {
    if (!serves(kernel) || kernel.family() != family) continue;
    if (kernel.gathers() != gathering && !std::holds_alternative<CacheGather>(kernel.launch))
      continue;
    if (closest == nullptr || obstacle_of(kernel) >= obstacle_of(*closest)) closest = &kernel;
  }
  if (closest == nullptr) return "it has no kernel for this operation";
  const bool hopper = closest->is_for_hopper();
  switch (obstacle_of(*closest)) {
    case Obstacle::kForced:
      return "ATTNKIT_BACKEND is sm80";
    case Obstacle::kGpu:
      return text("it needs compute capability ", hopper ? "9.0 (H100, H200)" : "8.0 or later",
                  ", and this GPU has ", device_.major, ".", device_.minor);
    case Obstacle::kBuild:
      return "this build lacks it: add 90a to CMAKE_CUDA_ARCHITECTURES";
    case Obstacle::kDtype:
      return text("it takes dtype bfloat16",
                  closest->needs_16_bits ? " or float16" : ", float16 or float32", " only");
    case Obstacle::kHeadDims:
      return text("it takes ", closest->head_dims.phrase, ", but q has ", call_.problem.qk_dim(),
                  " and v has ", call_.problem.v_dim());
    case Obstacle::kOption:
      return text("it lacks ", options()[std::countr_zero(asked_ & ~closest->takes)].phrase);
    default:
      return text("it takes ", closest->only_for.phrase);
  }
}

/// Why each family that lies wholly before the chosen kernel was not taken, starting `from` one.
std::string Dispatch::passed_over(const Kernel& chosen, std::string_view from) const {
  const std::span earlier(kernels().data(), &chosen);
  const auto competes = [&](const Kernel& kernel) {
    return serves(kernel) && kernel.gathers() == chosen.gathers();
  };
  std::string answer;
  std::string_view previous;
  for (const Kernel& kernel : earlier) {
    const std::string_view family = kernel.family();
    const auto is_kin = [&](const Kernel& other) {
      return competes(other) && other.family() == family;
    };
    if (!competes(kernel) || family == previous || (previous.empty() && family != from)) continue;
    if (std::ranges::any_of(kernels().subspan(earlier.size()), is_kin)) continue;
    answer +=
        text("; not ", previous = family, ", because ", reason_against(family, chosen.gathers()));
  }
  return answer;
}

std::string Dispatch::notes_on(const Kernel& kernel) const {
  const AttentionProblem& problem = call_.problem;
  std::string answer;
  if (kernel.widths != nullptr) {
    if (const auto [qk, v] = kernel.widths(call_); qk + v > problem.qk_dim() + problem.v_dim()) {
      answer += text("; the head dims are padded to ", qk, " and ", v);
    }
  }
  if (!problem.mask.empty() && !call_.cached && !kernel.gathers())
    answer += "; the mask's plan picks the tiles";
  const auto note_layout = [&](std::string_view name, const TensorView& array) {
    if (kernel.unaligned.empty() || has_aligned_rows(array)) return;
    answer += text("; ", name, " ", kernel.unaligned,
                   ", as its rows are not contiguous and 16-byte aligned");
  };
  note_layout("q", problem.q);
  note_layout(call_.cached ? "all of k_cache" : "k", call_.k());
  note_layout(call_.cached ? "all of v_cache" : "v", call_.v());
  if (converts_bias(problem)) answer += "; bias is copied to float32 first";
  return answer;
}

std::string Dispatch::explain() const {
  const Kernel& kernel = choose();
  std::string answer = text(kernel.name, ": ", kernel.describe(call_)), other_backward;
  if (std::holds_alternative<Forward>(kernel.launch)) {
    const Dispatch backwards = of<Backward>(call_, device_);
    if (const Kernel& backward = backwards.best(); backward.family() == kernel.family()) {
      answer += ", backward " + backward.describe(call_);
    } else {
      other_backward = text("; the backward is ", backward.name,
                            backwards.passed_over(backward, kernel.family()));
    }
  }
  return answer + notes_on(kernel) + passed_over(kernel, "sm90") + other_backward;
}

}  // namespace attnkit::gpu
