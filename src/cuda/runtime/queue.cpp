#include "cuda/runtime/queue.h"

#include <algorithm>
#include <array>
#include <limits>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

#include "attnkit/error.h"
#include "core/checks.h"
#include "core/host_device.h"
#include "cuda/runtime/advice.h"
#include "cuda/runtime/driver.h"

namespace attnkit::gpu {
namespace {

std::vector<DeviceInfo> query_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting GPUs");
  std::vector<DeviceInfo> devices(count);
  for (int device = 0; device < count; ++device) {
    const auto attribute = [&](cudaDeviceAttr name) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, name, device), "querying a GPU");
      return value;
    };
    devices[device] = {.major = attribute(cudaDevAttrComputeCapabilityMajor),
                       .minor = attribute(cudaDevAttrComputeCapabilityMinor),
                       .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                       .l2_bytes = attribute(cudaDevAttrL2CacheSize)};
  }
  return devices;
}

/// A new thread has none until it has set a device.
bool has_context() {
  static const auto current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return current(&context) == CUDA_SUCCESS && context != nullptr;
}

void allow_shared_memory(const void* kernel, int device, int bytes) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  if (allowed.contains({kernel, device})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
  allowed.insert({kernel, device});
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error while ") + action + ": " +
                           error_with_advice(status, CudaVersions::of_this_process()));
}

const DeviceInfo& device_info(int device) {
  static const std::vector<DeviceInfo> devices = query_devices();
  if (device < 0 || device >= std::ssize(devices)) {
    throw ValueError("the arrays are on cuda:" + std::to_string(device) + ", but there are " +
                     std::to_string(devices.size()) + " GPUs");
  }
  return devices[device];
}

Queue::Queue(Device device, const Context& context) : device_(device), context_(context) {
  check(cudaGetDevice(&previous_device_), "reading the current GPU");
  if (previous_device_ != device.index || !has_context()) {
    check(cudaSetDevice(device.index), "selecting the GPU");
  }
}

Queue::~Queue() {
  for (void* memory : owned_) cudaFreeAsync(memory, stream());
  if (previous_device_ != device_.index) cudaSetDevice(previous_device_);
}

TensorView Queue::scratch_like(TensorView like, DType dtype) {
  like.dtype = dtype;
  like.data = scratch<char>(like.elements() * size_of(dtype));
  return broadcasting(packed(like));
}

Queue::Grid Queue::grid_for(std::int64_t count) const {
  constexpr int kThreads = 256, kBlocksPerMultiprocessor = 32;
  const std::int64_t most = std::int64_t{info().multiprocessors} * kBlocksPerMultiprocessor;
  return {std::min(ceil_div(count, kThreads), most), kThreads};
}

void* Queue::allocate(std::size_t bytes) {
  bytes = std::max<std::size_t>(bytes, 1);
  if (context_.allocate_scratch) return context_.allocate_scratch(bytes);
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, stream()), "allocating scratch memory");
  owned_.push_back(memory);
  return memory;
}

void Queue::launch_untyped(const void* kernel, Grid grid, const void** arguments) const {
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw Unsupported("the call has more than 2^31 tiles");
  }
  if (grid.shared_bytes > 0)
    allow_shared_memory(kernel, device_.index, std::max(grid.shared_bytes, grid.most_shared_bytes));
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (grid.pdl && info().major >= 9) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = stream(),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)), "launching a kernel");
}

}  // namespace attnkit::gpu
