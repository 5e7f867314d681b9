// The vocabulary of argument checks. Every message reads "name: expected this, got that".
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include "attnkit/error.h"
#include "attnkit/tensor.h"

namespace attnkit {

using Extents = std::span<const std::int64_t>;

inline Extents shape_of(const TensorView& view) {
  return {view.shape.data(), static_cast<std::size_t>(view.rank)};
}

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, Extents extents);

template <class... Parts>
[[gnu::cold]] std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <class Error = ValueError>
[[noreturn, gnu::cold]] void refuse(std::string_view name, std::string_view expected,
                                    std::string_view got) {
  throw Error(text(name, ": expected ", expected, ", got ", got));
}

/// A view under the name that the caller knows it by. Construction checks that it is well formed.
class Argument {
 public:
  Argument(std::string_view name, const TensorView& view);

  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] const TensorView& view() const { return view_; }

  void expect_floats() const;
  void expect_indices() const;
  void expect_dtype(DType dtype) const;
  void expect_dtype_of(const Argument& other) const;
  void expect_device_of(const Argument& other) const;
  /// `axes`, if given, names the axes for the message.
  void expect_shape(Extents shape, std::string_view axes = {}) const;
  /// The same device, dtype and shape.
  void expect_like(const Argument& other) const;
  /// No two elements share an address.
  void expect_writable() const;
  [[noreturn]] void refuse_shape(std::string_view expected) const;

  /// The view with the rank of `shape`, and with stride 0 wherever its extent is 1.
  /// `axes` names the axes of `shape` for the message.
  [[nodiscard]] TensorView broadcast_to(std::initializer_list<std::int64_t> shape,
                                        std::string_view axes) const;

 private:
  std::string_view name_;
  TensorView view_;
};

/// With the strides of a contiguous array.
TensorView packed(TensorView view);

/// With stride 0 on each axis of extent 1.
TensorView broadcasting(TensorView view);

/// Adds an axis of extent 1 before `axis`.
TensorView with_axis(TensorView view, int axis);

/// Adds leading axes of extent 1.
TensorView with_rank(TensorView view, int rank);

}  // namespace attnkit
