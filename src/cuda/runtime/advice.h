// What a user can do about an error that comes from the driver's age or the build's architectures.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace attnkit::gpu {

/// Versions are CUDA's own numbers, such as 12040. Without a driver, `driver` is 0.
struct CudaVersions {
  int toolkit = CUDART_VERSION;
  int driver = 0;

  static CudaVersions of_this_process();
};

/// Such as "12.4".
std::string version_text(int version);

/// CUDA's description of `status`, then what to install or build if that would help.
std::string error_with_advice(cudaError_t status, CudaVersions versions);

}  // namespace attnkit::gpu
