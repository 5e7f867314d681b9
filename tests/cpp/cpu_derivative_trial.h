// Runs attention's forward-mode and second derivatives, beside central differences of the fp64
// reference, which knows nothing of their formulas.
#pragma once

#include <map>
#include <string>

#include "cpu_trial.h"

namespace attnkit::testing {

/// Outcomes have the names of what was differentiated: "out" for t_out, "dq" for h_q, and so on.
struct DerivativeTrial {
  /// Draws a tangent for each input that `of` has by now.
  explicit DerivativeTrial(Trial& of);

  [[nodiscard]] Outcome run() const;
  [[nodiscard]] Outcome reference() const;
  /// Compares the two on every instruction set that this processor has.
  void check() const { check(reference()); }
  void check(const Outcome& expected) const;

  Trial& trial;
  /// By the input's name. One that is erased is absent.
  std::map<std::string, Array> tangents;
  bool saves_lse_terms = false;
};

}  // namespace attnkit::testing
