// What a call borrows from the framework that owns its arrays.
#pragma once

#include <tvm/ffi/c_api.h>

#include <memory>
#include <stdexcept>
#include <vector>

#include "attnkit/context.h"
#include "attnkit/tensor.h"

namespace attnkit::binding {

/// Says that tvm-ffi already holds the error to raise.
struct AlreadyRaised {};

/// The framework's allocator has no memory left on a GPU.
struct OutOfDeviceMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Whose stream, memory and threads a call takes.
struct Caller {
  /// All of them, from XLA. Otherwise tvm-ffi knows the stream and the allocator.
  const Context* context = nullptr;
  bool has_torch_threads = false;
};

/// The framework's current stream on a GPU.
void* current_stream(Device device);

/// Bytes from the framework's allocator. They go back to it, in stream order, with this object.
class FrameworkMemory {
 public:
  FrameworkMemory(Device device, std::size_t bytes);

  [[nodiscard]] void* data() const;

  /// Hands the memory to Python, as an array.
  TVMFFIAny release();

 private:
  std::unique_ptr<void, int (*)(void*)> tensor_{nullptr, TVMFFIObjectDecRef};
};

/// Scratch memory lives as long as this object.
class HostResources {
 public:
  HostResources(Device device, Caller caller);
  HostResources(const HostResources&) = delete;
  HostResources& operator=(const HostResources&) = delete;

  [[nodiscard]] const Context& context() const { return context_; }

 private:
  Context context_;
  std::vector<FrameworkMemory> scratch_;
};

}  // namespace attnkit::binding
