// What each kind of device provides. Problems may be empty along any axis but the head dimension.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "attnkit/context.h"
#include "core/attention/problem.h"
#include "core/attention/tangents.h"
#include "core/cache/problem.h"
#include "core/linear/problem.h"
#include "core/mla/problem.h"
#include "core/rotary/problem.h"
#include "core/top_keys/problem.h"

namespace attnkit {

/// Serves one call, with that call's threads, stream and scratch memory.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual void run(const AttentionProblem& problem, const ForwardArrays& arrays) = 0;
  virtual void run(const AttentionProblem& problem, const BackwardArrays& arrays) = 0;
  virtual void run(const AttentionProblem& problem, const JvpArrays& arrays) = 0;
  virtual void run(const AttentionProblem& problem, const HvpArrays& arrays) = 0;
  virtual void run(const CacheProblem& problem, const ForwardArrays& arrays) = 0;
  virtual void run(const CacheWriteProblem& problem) = 0;
  virtual void run(const MlaProblem& problem, const ForwardArrays& arrays) = 0;
  virtual void run(const LinearProblem& problem, const LinearArrays& arrays) = 0;
  virtual void run(const LinearProblem& problem, const LinearBackwardArrays& arrays) = 0;
  virtual void run(const LinearStepProblem& problem, const TensorView& out) = 0;
  virtual void run(const RotaryProblem& problem) = 0;
  /// `out` is [batch, 1, seq, count].
  virtual void run(const TopKeysProblem& problem, const TensorView& out) = 0;

  /// Fills the problem's `mask_plan`.
  virtual void plan_mask(const AttentionProblem& problem) = 0;

  /// Every `out` is [a, b, c, dim] and every `lse` is [a, b, c]; there is at least one part.
  virtual void merge(std::span<const Partial> parts, const Partial& merged) = 0;
  virtual void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                              std::span<const Partial> d_parts) = 0;

  /// Starts with the kernel's name, such as "cpu avx2" or "sm90".
  [[nodiscard]] virtual std::string explain(const AttentionProblem& problem) const = 0;
  [[nodiscard]] virtual std::string explain(const CacheProblem& problem) const = 0;
  [[nodiscard]] virtual std::string explain(const MlaProblem& problem) const = 0;
  [[nodiscard]] virtual std::string explain(const LinearProblem& problem) const = 0;
  [[nodiscard]] virtual std::string explain(const TopKeysProblem& problem) const = 0;

  /// Copies an index array to the host so that its values can be checked. Waits for the stream.
  [[nodiscard]] virtual std::vector<std::int64_t> read_indices(const TensorView& indices) = 0;

  virtual void copy_bytes(void* to, const void* from, std::size_t bytes) = 0;
};

std::unique_ptr<Backend> cpu_backend(const Context& context, bool fp64_arithmetic = false);

/// Lines of a label, a tab and a value, on the kernels that were built and the devices in reach.
std::string cpu_inventory();

/// Defined only in builds with ATTNKIT_WITH_CUDA.
std::unique_ptr<Backend> cuda_backend(const Context& context, Device device);
std::string cuda_inventory();

}  // namespace attnkit
