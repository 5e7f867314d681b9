#include "attnkit/tensor.h"

#include <algorithm>

#include "core/checks.h"

namespace attnkit {

TensorView TensorView::contiguous(void* data, DType dtype,
                                  std::initializer_list<std::int64_t> shape, Device device) {
  if (shape.size() > kMaxRank) refuse("shape", "at most 4 axes", text(shape.size()));
  TensorView view{data, dtype, device, static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= std::max<std::int64_t>(view.shape[axis], 1);
  }
  return view;
}

}  // namespace attnkit
