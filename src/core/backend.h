// What each kind of device provides. Problems may be empty along any axis but the head dimension.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "attnkit/context.h"
#include "core/attention/problem.h"
#include "core/cache/problem.h"
#include "core/linear/problem.h"
#include "core/mla/problem.h"

namespace attnkit {

class Backend {
 public:
  virtual ~Backend() = default;

  /// Lines of a label, a tab and a value, on the kernels that were built and the devices in reach.
  [[nodiscard]] virtual std::string inventory() const = 0;

  virtual void attention(const AttentionProblem& problem, const ForwardArrays& arrays,
                         const Context& context) const = 0;
  virtual void attention_backward(const AttentionProblem& problem, const BackwardArrays& arrays,
                                  const Context& context) const = 0;
  virtual void attention_with_cache(const CacheProblem& problem, const ForwardArrays& arrays,
                                    const Context& context) const = 0;
  virtual void mla_attention(const MlaProblem& problem, const ForwardArrays& arrays,
                             const Context& context) const = 0;

  virtual void linear_attention(const LinearProblem& problem, const LinearArrays& arrays,
                                const Context& context) const = 0;
  virtual void linear_attention_backward(const LinearProblem& problem,
                                         const LinearBackwardArrays& arrays,
                                         const Context& context) const = 0;
  virtual void linear_attention_decode(const LinearStepProblem& problem, const TensorView& out,
                                       const Context& context) const = 0;

  /// Fills the problem's `mask_plan`.
  virtual void plan_mask(const AttentionProblem& problem, const Context& context) const = 0;

  virtual void merge(const MergeProblem& problem, const Partial& merged,
                     const Context& context) const = 0;
  virtual void merge_backward(const MergeProblem& problem, const Partial& d_merged,
                              std::span<const Partial> d_parts, const Context& context) const = 0;

  /// Starts with the kernel's name, such as "cpu avx2" or "sm90", or with "unsupported".
  [[nodiscard]] virtual std::string explain(const AttentionProblem& problem,
                                            const Context& context) const = 0;
  [[nodiscard]] virtual std::string explain(const CacheProblem& problem,
                                            const Context& context) const = 0;
  [[nodiscard]] virtual std::string explain(const MlaProblem& problem,
                                            const Context& context) const = 0;
  [[nodiscard]] virtual std::string explain(const LinearProblem& problem,
                                            const Context& context) const = 0;

  /// Copies an index array to the host so that its values can be checked. Waits for the stream.
  [[nodiscard]] virtual std::vector<std::int64_t> read_indices(const TensorView& indices,
                                                               const Context& context) const = 0;

  virtual void copy_bytes(void* to, const void* from, std::size_t bytes, Device device,
                          const Context& context) const = 0;
};

const Backend& cpu_backend();

/// Defined only in builds with ATTNKIT_WITH_CUDA.
const Backend& cuda_backend();

}  // namespace attnkit
