#include "core/checks.h"

#include <algorithm>
#include <cstdlib>

#include "core/dispatch.h"

namespace attnkit {

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  constexpr std::array kNames{"float16", "bfloat16", "float32", "float64",
                              "int32",   "int64",    "bool",    "float8_e4m3fn"};
  const auto at = static_cast<std::size_t>(dtype);
  return stream << (at < kNames.size() ? kNames[at] : "an unknown dtype");
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.kind == Device::Kind::kCpu ? stream << "cpu" : stream << "cuda:" << device.index;
}

std::ostream& operator<<(std::ostream& stream, Extents extents) {
  stream << '[';
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    stream << (axis == 0 ? "" : ", ") << extents[axis];
  }
  return stream << ']';
}

Argument::Argument(std::string_view name, const TensorView& view) : name_(name), view_(view) {
  if (view.rank < 0 || view.rank > TensorView::kMaxRank) {
    refuse(name, "at most 4 axes", text(view.rank));
  }
  bool empty = false;
  for (const std::int64_t extent : shape_of(view)) {
    if (extent < 0) refuse_shape("no negative extent");
    empty = empty || extent == 0;
  }
  if (empty) return;
  if (view.data == nullptr) refuse(name, "an array with memory", "a null pointer");
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    refuse(name, text("an address aligned to ", size_of(view.dtype), " bytes"), text(view.data));
  }
}

void Argument::expect_floats() const {
  const DType dtype = view_.dtype;
  if (dtype != DType::kFloat16 && dtype != DType::kBFloat16 && dtype != DType::kFloat32 &&
      dtype != DType::kFloat64) {
    refuse<TypeError>(name_, "dtype float16, bfloat16, float32 or float64", text(dtype));
  }
}

void Argument::expect_indices() const {
  if (view_.dtype != DType::kInt32 && view_.dtype != DType::kInt64) {
    refuse<TypeError>(name_, "dtype int32 or int64", text(view_.dtype));
  }
}

void Argument::expect_dtype(DType dtype) const {
  if (view_.dtype != dtype) refuse<TypeError>(name_, text("dtype ", dtype), text(view_.dtype));
}

void Argument::expect_dtype_of(const Argument& other) const {
  if (view_.dtype != other.view_.dtype) {
    refuse<TypeError>(name_, text("dtype ", other.view_.dtype, " like ", other.name_),
                      text(view_.dtype));
  }
}

void Argument::expect_device_of(const Argument& other) const {
  if (view_.device != other.view_.device && other.view_.device != kNoDevice) {
    refuse(name_, text("device ", other.view_.device, " like ", other.name_), text(view_.device));
  }
}

void Argument::expect_shape(Extents shape, std::string_view axes) const {
  const Extents actual = shape_of(view_);
  if (!std::equal(actual.begin(), actual.end(), shape.begin(), shape.end())) {
    refuse_shape(text("shape ", axes, axes.empty() ? "" : " = ", shape));
  }
}

void Argument::expect_like(const Argument& other) const {
  expect_device_of(other);
  expect_dtype_of(other);
  expect_shape(shape_of(other.view_));
}

void Argument::expect_writable() const {
  if (view_.elements() == 0) return;
  // Each axis must step over everything that the axes with smaller strides reach.
  for (int axis = 0; axis < view_.rank; ++axis) {
    if (view_.shape[axis] == 1) continue;
    const std::int64_t step = std::abs(view_.strides[axis]);
    std::int64_t reach = 0;
    for (int inner = 0; inner < view_.rank; ++inner) {
      const std::int64_t stride = std::abs(view_.strides[inner]);
      if (inner != axis && stride <= step) reach += stride * (view_.shape[inner] - 1);
    }
    if (step <= reach) {
      const Extents strides = Extents(view_.strides).first(view_.rank);
      refuse(name_, "an output that does not overlap itself",
             text("shape ", shape_of(view_), " with strides ", strides));
    }
  }
}

void Argument::refuse_shape(std::string_view expected) const {
  refuse(name_, expected, text("shape ", shape_of(view_)));
}

TensorView Argument::broadcast_to(std::initializer_list<std::int64_t> shape,
                                  std::string_view axes) const {
  const Extents target(shape.begin(), shape.size());
  const int rank = static_cast<int>(target.size());
  const TensorView view = broadcasting(with_rank(view_, rank));
  bool fits = view.rank == rank;
  for (int axis = 0; fits && axis < rank; ++axis) {
    fits = view.shape[axis] == 1 || view.shape[axis] == target[axis];
  }
  if (!fits) refuse_shape(text("a shape that broadcasts to ", axes, " = ", target));
  return view;
}

}  // namespace attnkit
