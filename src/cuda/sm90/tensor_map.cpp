#include "cuda/sm90/tensor_map.h"

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/common/driver.h"
#include "cuda/sm90/swizzle.h"

namespace attnkit::gpu::sm90 {

TensorMap make_tensor_map(const TensorView& array, bool packed, int tile_rows) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");

  TensorMap result{};
  if (array.elements() == 0) return result;  // no tile of it is ever loaded

  const auto extent = [&](int axis) { return static_cast<cuuint64_t>(array.shape[axis]); };
  const auto stride = [&](int axis) -> cuuint64_t {
    return array.shape[axis] == 1 ? kPanelRowBytes : array.strides[axis] * size_of(array.dtype);
  };
  std::array<cuuint64_t, 4> extents{extent(3), extent(1), extent(2), extent(0)};
  std::array<cuuint64_t, 3> strides{stride(1), stride(2), stride(0)};
  auto address = reinterpret_cast<std::uintptr_t>(array.data);
  if (packed) {
    result.packed_tokens = static_cast<int>(array.shape[1]);
    extents[3] = extent(1) + 1;
    strides[2] = stride(1);
    address -= extent(1) * stride(1);
  }
  const std::array<cuuint32_t, 4> box{kPanelColumns, static_cast<cuuint32_t>(tile_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};

  const CUresult status =
      encode(&result.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, extents.size(),
             reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
             extents.data(), strides.data(), box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with code " + std::to_string(status));
  }
  return result;
}

}  // namespace attnkit::gpu::sm90
