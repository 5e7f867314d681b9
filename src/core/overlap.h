// Whether two strided arrays have memory in common.
#pragma once

#include <string_view>

#include "core/checks.h"

namespace attnkit {

/// The addresses that an array spans. Both ends are included.
struct Bytes {
  std::int64_t lowest, highest;

  static Bytes of(const TensorView& array) {
    const auto start = reinterpret_cast<std::intptr_t>(array.data);
    const int size = size_of(array.dtype);
    Bytes bytes{start, start + size - 1};
    for (int axis = 0; axis < array.rank; ++axis) {
      const std::int64_t span = (array.shape[axis] - 1) * array.strides[axis] * size;
      (span < 0 ? bytes.lowest : bytes.highest) += span;
    }
    return bytes;
  }

  [[nodiscard]] bool meets(const Bytes& other) const {
    return lowest <= other.highest && other.lowest <= highest;
  }
};

/// Exact, but for layouts so entangled that a long search does not settle them. Those count as
/// sharing.
bool share_memory(const TensorView& first, const TensorView& second);

/// An array that a call updates in place, and that no other array of the call may overlap.
class UpdatedArray {
 public:
  explicit UpdatedArray(const Argument& array) : array_(array), bytes_(Bytes::of(array.view())) {}

  void expect_apart(std::string_view name, const TensorView& other) const {
    if (bytes_.meets(Bytes::of(other))) expect_interleaved(name, other);
  }
  void expect_apart(std::string_view name, const OptionalTensor& other) const {
    if (other) expect_apart(name, *other);
  }

 private:
  void expect_interleaved(std::string_view name, const TensorView& other) const;

  Argument array_;
  Bytes bytes_;
};

}  // namespace attnkit
