#include "cuda/sm90/tile/tensor_map.h"

#include <array>
#include <stdexcept>
#include <string>

#include "cuda/runtime/driver.h"
#include "cuda/sm90/tile/swizzle.h"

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
  const cuuint64_t columns = extent(3) * size_of(array.dtype) / 2;
  std::array<cuuint64_t, 5> extents{columns, extent(1), extent(2), extent(0), 1};
  std::array<cuuint64_t, 4> strides{stride(1), stride(2), stride(0), kPanelRowBytes};
  if (packed) {
    constexpr cuuint64_t kWindowRows = 1 << 30, kWrappingStride = 1ULL << 34;
    result.window_rows = kWindowRows;
    extents = {columns, kWindowRows, extent(2), extent(1) + 1, kWindowRows + 1};
    strides = {stride(1), stride(2), stride(1), kWrappingStride - stride(1) % kWrappingStride};
  }
  const std::array<cuuint32_t, 5> box{kPanelColumns, static_cast<cuuint32_t>(tile_rows), 1, 1, 1};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};

  const CUresult status =
      encode(&result.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, extents.size(), array.data,
             extents.data(), strides.data(), box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with code " + std::to_string(status));
  }
  return result;
}

}  // namespace attnkit::gpu::sm90
