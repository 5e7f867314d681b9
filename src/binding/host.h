// What a call borrows from the framework that owns its arrays.
#pragma once

#include <vector>

#include "attnkit/context.h"
#include "attnkit/tensor.h"

namespace attnkit::binding {

/// Says that tvm-ffi already holds the error to raise.
struct AlreadyRaised {};

/// Whose stream, memory and threads a call takes.
struct Lender {
  /// All of them, when the caller is XLA. Otherwise tvm-ffi knows the stream and the allocator.
  const Context* context = nullptr;
  bool has_torch_threads = false;
};

/// The framework's current stream on a GPU.
void* current_stream(Device device);

/// Scratch memory goes back to the framework's allocator, in stream order, with this object.
class HostResources {
 public:
  HostResources(Device device, Lender lender);
  HostResources(const HostResources&) = delete;
  HostResources& operator=(const HostResources&) = delete;
  ~HostResources();

  [[nodiscard]] const Context& context() const { return context_; }

 private:
  void* allocate(std::size_t bytes);

  Device device_;
  Context context_;
  std::vector<void*> scratch_tensors_;
};

}  // namespace attnkit::binding
