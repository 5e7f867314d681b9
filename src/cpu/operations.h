// The CPU's operations. `T` is the type of the arithmetic, float or double.
#pragma once

#include <span>

#include "attnkit/context.h"
#include "core/attention/tangents.h"
#include "core/cache/problem.h"
#include "core/linear/problem.h"
#include "core/mla/problem.h"
#include "core/rotary/problem.h"
#include "core/top_keys/problem.h"

namespace attnkit::cpu {

template <class T>
void forward(const AttentionProblem& problem, const ForwardArrays& arrays, const Context& context);

/// Writes nothing if it throws.
template <class T>
void append_and_attend(const CacheProblem& problem, const ForwardArrays& arrays,
                       const Context& context);

template <class T>
void absorb_and_attend(const MlaProblem& problem, const ForwardArrays& arrays,
                       const Context& context);

template <class T>
void backward(const AttentionProblem& problem, const BackwardArrays& arrays,
              const Context& context);

template <class T>
void jvp(const AttentionProblem& problem, const JvpArrays& arrays, const Context& context);

template <class T>
void hvp(const AttentionProblem& problem, const HvpArrays& arrays, const Context& context);

template <class T>
void linear_forward(const LinearProblem& problem, const LinearArrays& arrays,
                    const Context& context);

template <class T>
void linear_backward(const LinearProblem& problem, const LinearBackwardArrays& arrays,
                     const Context& context);

/// Writes nothing if it throws.
template <class T>
void linear_step(const LinearStepProblem& problem, const TensorView& out, const Context& context);

template <class T>
void rotary_step(const RotaryProblem& problem, const Context& context);

template <class T>
void top_keys(const TopKeysProblem& problem, const TensorView& out, const Context& context);

/// Each array may have a dtype of its own.
template <class T>
void merge(std::span<const Partial> parts, const ForwardArrays& merged, const Context& context);

template <class T>
void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                    std::span<const Partial> d_parts, const Context& context);

}  // namespace attnkit::cpu

// NOLINTBEGIN(bugprone-macro-parentheses): it is the name of a template.
#define ATTNKIT_INSTANTIATE(operation)                  \
  template decltype(operation<float>) operation<float>; \
  template decltype(operation<double>) operation<double>;
// NOLINTEND(bugprone-macro-parentheses)
