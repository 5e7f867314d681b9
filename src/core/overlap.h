// Whether two strided arrays have memory in common.
#pragma once

#include <string_view>

#include "core/checks.h"

namespace attnkit {

/// Exact, but for layouts so entangled that a long search does not settle them. Those count as
/// sharing.
bool share_memory(const TensorView& first, const TensorView& second);

/// An array that a call updates in place, and that no other array of the call may overlap.
class UpdatedArray {
 public:
  explicit UpdatedArray(const Argument& array) : array_(array) {}

  void expect_apart(std::string_view name, const TensorView& other) const;
  void expect_apart(std::string_view name, const OptionalTensor& other) const {
    if (other) expect_apart(name, *other);
  }

 private:
  Argument array_;
};

}  // namespace attnkit
