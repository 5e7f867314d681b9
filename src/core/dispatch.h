// Picks the backend for a device.
#pragma once

#include "attnkit/error.h"
#include "core/backend.h"

namespace attnkit {

inline const Backend& backend_for(Device device) {
  if (device.kind == Device::Kind::kCpu) return cpu_backend();
#ifdef ATTNKIT_WITH_CUDA
  return cuda_backend();
#else
  throw Unsupported("this attnkit was built without CUDA; install it again with nvcc on the PATH");
#endif
}

}  // namespace attnkit
