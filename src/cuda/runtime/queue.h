// One call's use of a GPU: its device, stream and scratch memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "attnkit/context.h"
#include "attnkit/tensor.h"

namespace attnkit::gpu {

/// Throws std::runtime_error unless `status` is a success.
void check(cudaError_t status, const char* action);

struct DeviceInfo {
  int major = 0, minor = 0;
  int multiprocessors = 0;
  int l2_bytes = 0;
};

const DeviceInfo& device_info(int device);

/// Makes `device` current for as long as it lives.
class Queue {
 public:
  Queue(Device device, const Context& context);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] cudaStream_t stream() const { return static_cast<cudaStream_t>(context_.stream); }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const DeviceInfo& info() const { return device_info(device_.index); }

  /// Uninitialised memory for the work of this call.
  template <class T>
  T* scratch(std::int64_t count) {
    return static_cast<T*>(allocate(static_cast<std::size_t>(count) * sizeof(T)));
  }

  template <class T>
  T* zeroed_scratch(std::int64_t count) {
    T* memory = scratch<T>(count);
    check(cudaMemsetAsync(memory, 0, count * sizeof(T), stream()), "clearing scratch memory");
    return memory;
  }

  /// Counters at 0, for one kernel alone, which must leave them at 0.
  int* counters(int count);

  /// An uninitialised contiguous array with the shape of `like`.
  TensorView scratch_like(TensorView like, DType dtype);

  struct Grid {
    std::int64_t blocks;
    int threads;
    int shared_bytes = 0;
    /// Programmatic dependent launch: it may start before the previous kernel ends, and calls
    /// `pdl_wait` itself.
    bool pdl = false;
    /// So many neighbouring blocks run at the same time, and can reach each other's shared memory.
    int cluster_blocks = 1;
    /// For a kernel whose `shared_bytes` differ between launches.
    int most_shared_bytes = 0;
  };

  /// Does nothing for an empty grid.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) {
    [&](const Parameters&... converted) {
      const void* pointers[] = {&converted...};
      launch_untyped(reinterpret_cast<const void*>(kernel), grid, pointers);
    }(arguments...);
  }

  /// A grid for a kernel that strides over `count` independent items.
  [[nodiscard]] Grid grid_for(std::int64_t count) const;

 private:
  void* allocate(std::size_t bytes);
  void launch_untyped(const void* kernel, Grid grid, const void** arguments) const;

  Device device_;
  const Context& context_;
  int previous_device_ = 0;
  std::vector<void*> owned_;
};

}  // namespace attnkit::gpu
