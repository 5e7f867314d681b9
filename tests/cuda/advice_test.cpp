#include "cuda/runtime/advice.h"

#include <gtest/gtest.h>

#include <stdexcept>

#include "cuda/runtime/queue.h"

namespace attnkit::gpu {
namespace {

std::string advice(cudaError_t status, int toolkit, int driver) {
  const std::string whole = error_with_advice(status, {toolkit, driver});
  const std::string own = cudaGetErrorString(status);
  EXPECT_TRUE(whole.starts_with(own)) << whole;
  return whole.substr(own.size());
}

TEST(Advice, NamesTheDriverToInstall) {
  EXPECT_EQ(advice(cudaErrorInsufficientDriver, 13000, 12040),
            "; attnkit was built with CUDA 13.0, and the driver is for CUDA 12.4: install NVIDIA "
            "driver 580 or later, or build attnkit with nvcc 12");
  EXPECT_TRUE(advice(cudaErrorInsufficientDriver, 12080, 11080).ends_with("driver 525 or later"));
  EXPECT_EQ(advice(cudaErrorInsufficientDriver, 14010, 0),
            "; no driver was found: install an NVIDIA driver for CUDA 14");
}

TEST(Advice, OffersMachineCodeWherePtxCannotServe) {
  const std::string old_driver = advice(cudaErrorUnsupportedPtxVersion, 12080, 12020);
  EXPECT_NE(old_driver.find("install a driver for CUDA 12.8"), std::string::npos);
  EXPECT_TRUE(old_driver.ends_with("CMAKE_CUDA_ARCHITECTURES=native"));
  EXPECT_EQ(advice(cudaErrorMemoryAllocation, 12080, 12020), "");
}

TEST(Advice, ComesWithEveryCheckedError) {
  try {
    check(cudaErrorNoKernelImageForDevice, "launching a kernel");
    FAIL();
  } catch (const std::runtime_error& error) {
    EXPECT_TRUE(std::string(error.what()).ends_with("CMAKE_CUDA_ARCHITECTURES=native"));
  }
}

}  // namespace
}  // namespace attnkit::gpu
