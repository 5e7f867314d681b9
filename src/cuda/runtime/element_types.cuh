// From a dtype to the type that stores it.
#pragma once

#include "attnkit/tensor.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

inline bool is_element(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

/// These call `use` with a value of the type that stores `dtype`.
template <class Use>
void with_16_bit_element(DType dtype, Use use) {
  dtype == DType::kFloat16 ? use(__half{}) : use(__nv_bfloat16{});
}

template <class Use>
void with_element(DType dtype, Use use) {
  dtype == DType::kFloat32 ? use(float{}) : with_16_bit_element(dtype, use);
}

}  // namespace attnkit::gpu
