#include "attnkit/tensor.h"

#include <algorithm>

#include "core/checks.h"

namespace attnkit {

TensorView TensorView::contiguous(void* data, DType dtype,
                                  std::initializer_list<std::int64_t> shape, Device device) {
  if (shape.size() > kMaxRank) refuse("shape", "at most 4 axes", text(shape.size()));
  TensorView view{data, dtype, device, static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  return packed(view);
}

TensorView packed(TensorView view) {
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= std::max<std::int64_t>(view.shape[axis], 1);
  }
  return view;
}

TensorView broadcasting(TensorView view) {
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) view.strides[axis] = 0;
  }
  return view;
}

TensorView with_axis(TensorView view, int axis) {
  for (int at = TensorView::kMaxRank - 1; at > axis; --at) {
    view.shape[at] = view.shape[at - 1];
    view.strides[at] = view.strides[at - 1];
  }
  view.shape[axis] = 1;
  view.strides[axis] = 0;
  ++view.rank;
  return view;
}

TensorView with_rank(TensorView view, int rank) {
  while (view.rank < rank) view = with_axis(view, 0);
  return view;
}

}  // namespace attnkit
