#include "cuda/runtime/advice.h"

#include "core/checks.h"

namespace attnkit::gpu {
namespace {

constexpr const char* kBuildForThisGpu =
    "build attnkit on this machine with CMAKE_CUDA_ARCHITECTURES=native";

/// Machine code runs under any driver of its toolkit's major version.
std::string oldest_driver_for(int toolkit) {
  switch (const int major = toolkit / 1000) {
    case 12:
      return "NVIDIA driver 525 or later";
    case 13:
      return "NVIDIA driver 580 or later";
    default:
      return text("an NVIDIA driver for CUDA ", major);
  }
}

std::string advice_on(cudaError_t status, CudaVersions versions) {
  const auto [toolkit, driver] = versions;
  const std::string mismatch = text("attnkit was built with CUDA ", version_text(toolkit),
                                    ", and the driver is for CUDA ", version_text(driver));
  const std::string newer_driver = text("install a driver for CUDA ", version_text(toolkit));
  switch (status) {
    case cudaErrorInsufficientDriver:
      if (driver == 0) return text("no driver was found: install ", oldest_driver_for(toolkit));
      return text(mismatch, ": install ", oldest_driver_for(toolkit),
                  driver >= 12000 ? text(", or build attnkit with nvcc ", driver / 1000) : "");
    case cudaErrorCallRequiresNewerDriver:
      return text(mismatch, ": ", newer_driver);
    case cudaErrorUnsupportedPtxVersion:
      return text(mismatch, ", so it cannot compile the PTX: ", newer_driver, ", or ",
                  kBuildForThisGpu);
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return text("this build has " ATTNKIT_GPU_CODE ": ", kBuildForThisGpu);
    default:
      return "";
  }
}

}  // namespace

CudaVersions CudaVersions::of_this_process() {
  CudaVersions versions;
  cudaDriverGetVersion(&versions.driver);
  return versions;
}

std::string version_text(int version) { return text(version / 1000, ".", version % 1000 / 10); }

std::string error_with_advice(cudaError_t status, CudaVersions versions) {
  const std::string advice = advice_on(status, versions);
  return text(cudaGetErrorString(status), advice.empty() ? "" : "; ", advice);
}

}  // namespace attnkit::gpu
