// The driver's functions, found through the runtime so that the library loads with no driver.
#pragma once

#include <cudaTypedefs.h>

#include <stdexcept>
#include <string>

#include "cuda/runtime/queue.h"

namespace attnkit::gpu {

template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
        "looking up a driver function");
  if (function == nullptr) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return reinterpret_cast<Function>(function);
}

}  // namespace attnkit::gpu
