// The kernels that one call of attention takes, and the state of a thread that runs them.
#pragma once

#include "cpu/instruction_set.h"
#include "cpu/schedule.h"
#include "cpu/workers.h"

namespace attnkit::cpu {

template <class T>
struct CallKernels : TileKernels<T> {
  explicit CallKernels(const AttentionProblem& problem)
      : CallKernels(chosen_kernels<T>(), chosen_attention<T>(problem.q.dtype)) {}

  CallKernels(const TileKernels<T>& kernels, const AttentionKernels<T>& for_tiles)
      : TileKernels<T>(kernels), tiled(for_tiles) {}

  [[nodiscard]] const AttentionKernels<T>& of(const Unit& unit) const {
    return unit.in_place ? this->attention : tiled;
  }

  /// The result refers to this one.
  [[nodiscard]] CallKernels without_matrix_unit() const { return {*this, this->attention}; }

  const AttentionKernels<T>& tiled;
};

/// Sets this thread up for one task. Between tasks, other libraries may use it in their own ways.
template <class T>
class TaskScope {
 public:
  explicit TaskScope(const AttentionKernels<T>& kernels)
      : kernels_(kernels), flush_(kernels.flushes_subnormals) {
    kernels.begin();
  }
  ~TaskScope() { kernels_.end(); }
  TaskScope(const TaskScope&) = delete;
  TaskScope& operator=(const TaskScope&) = delete;

 private:
  const AttentionKernels<T>& kernels_;
  FlushSubnormals flush_;
};

}  // namespace attnkit::cpu
