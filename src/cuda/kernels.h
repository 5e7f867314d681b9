// The table of GPU kernels: what each supports, and how it is launched. Dispatch, `explain` and the
// table in docs/limits.md all read it.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "core/mla/problem.h"
#include "core/top_keys/problem.h"
#include "cuda/decode/decode.h"
#include "cuda/linear/kernels.h"
#include "cuda/softmax/forward.h"

namespace attnkit::gpu {

/// A problem of any operation, as dispatch sees it.
struct Call {
  const AttentionProblem& problem;
  const CacheProblem* cached = nullptr;
  const LinearProblem* linear = nullptr;

  static Call of(const LinearProblem& problem) { return {problem.attention, nullptr, &problem}; }

  [[nodiscard]] const TensorView& k() const { return cached ? cached->cache.k : problem.k; }
  [[nodiscard]] const TensorView& v() const { return cached ? cached->cache.v : problem.v; }
};

/// `phrase` completes "it takes ...".
struct Rule {
  std::string_view phrase;
  bool (*holds)(const Call&) = nullptr;
};

/// What a call may ask for beyond a band over aligned rows. Bit n stands for `options()[n]`.
using Options = unsigned;
std::span<const Rule> options();

struct Widths {
  int qk, v;
};

/// A launch's type says which operation it serves.
using Backward = void (*)(const AttentionProblem&, const BackwardArrays&, Queue&);
using CacheGather = void (*)(const CacheProblem&, const ForwardArrays&, Queue&);
using LatentForward = void (*)(const MlaProblem&, const ForwardArrays&, Queue&);
using LinearScanner = linear::Scanner (*)(const LinearProblem&);
using LinearStep = void (*)(const LinearStepProblem&, const TensorView&, Queue&);
using TopKeys = void (*)(const TopKeysProblem&, const TensorView&, Queue&);

struct Kernel {
  /// The first word is its family. A forward and a backward of one name round their scores alike.
  std::string_view name;
  std::variant<Forward, Backward, DecodePlanner, CacheGather, LatentForward, LinearScanner,
               LinearStep, TopKeys>
      launch;

  Rule head_dims;
  Options takes = 0;
  Rule only_for{};

  std::string (*describe)(const Call&) = nullptr;
  /// The head dims that it computes with, if it pads.
  Widths (*widths)(const Call&) = nullptr;
  /// What happens to an array whose rows are not aligned, if that costs time.
  std::string_view unaligned{};
  /// Whether a backward has read each key and value for the last time when it writes dk and dv.
  bool can_overwrite_keys = false;
  bool needs_16_bits = is_for_hopper();

  [[nodiscard]] constexpr std::string_view family() const { return name.substr(0, name.find(' ')); }
  [[nodiscard]] bool gathers() const { return name.ends_with("gather"); }
  /// It then needs compute capability 9.0. The others take 8.0 or later.
  [[nodiscard]] constexpr bool is_for_hopper() const { return family() == "sm90"; }
  [[nodiscard]] bool is_built() const { return head_dims.holds != nullptr; }
};

/// A call takes the first of its operation that supports it.
std::span<const Kernel> kernels();

}  // namespace attnkit::gpu
