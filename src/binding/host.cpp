#include "binding/host.h"

#include <dlfcn.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace attnkit::binding {
namespace {

/// PyTorch's intra-op pool, reached through its stable C ABI.
class TorchThreads final : public ThreadPool {
 public:
  /// Null unless the process has loaded a PyTorch that exports its pool.
  static ThreadPool* find() {
    static TorchThreads pool;
    return pool.parallel_for_ != nullptr && pool.get_num_threads_ != nullptr ? &pool : nullptr;
  }

  [[nodiscard]] int size() const override {
    std::uint32_t count = 1;
    get_num_threads_(&count);
    return static_cast<int>(count);
  }

  void run(int count, const std::function<void(int)>& task) override {
    const Body body = [](std::int64_t begin, std::int64_t end, const void* closure) {
      const auto& run_one = *static_cast<const std::function<void(int)>*>(closure);
      for (std::int64_t at = begin; at < end; ++at) run_one(static_cast<int>(at));
    };
    if (parallel_for_(0, count, 1, body, &task) != 0) {
      throw std::runtime_error("PyTorch's thread pool failed to run attnkit's tasks");
    }
  }

 private:
  using Body = void (*)(std::int64_t begin, std::int64_t end, const void* closure);
  using ParallelFor = std::int32_t (*)(std::int64_t begin, std::int64_t end, std::int64_t grain,
                                       Body body, const void* closure);
  using GetNumThreads = std::int32_t (*)(std::uint32_t* count);

  TorchThreads() {
    if (void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)) {
      parallel_for_ = reinterpret_cast<ParallelFor>(dlsym(library, "torch_parallel_for"));
      get_num_threads_ = reinterpret_cast<GetNumThreads>(dlsym(library, "torch_get_num_threads"));
    }
  }

  ParallelFor parallel_for_ = nullptr;
  GetNumThreads get_num_threads_ = nullptr;
};

}  // namespace

void* current_stream(Device device) { return TVMFFIEnvGetStream(kDLCUDA, device.index); }

FrameworkMemory::FrameworkMemory(Device device, std::size_t bytes) {
  const bool on_gpu = device.kind == Device::Kind::kCuda;
  auto extent = static_cast<std::int64_t>(bytes);
  DLTensor prototype{};
  prototype.device = {on_gpu ? kDLCUDA : kDLCPU, device.index};
  prototype.dtype = {kDLBool, 8, 1};
  prototype.ndim = 1;
  prototype.shape = &extent;
  void* handle = nullptr;
  if (TVMFFIEnvTensorAlloc(&prototype, &handle) == 0) {
    tensor_.reset(handle);
    return;
  }
  // PyTorch's allocator reports every failure as a MemoryError, which retry loops do not catch.
  TVMFFIErrorMoveFromRaised(&handle);
  tensor_.reset(handle);
  const TVMFFIByteArray text = TVMFFIErrorGetCellPtr(handle)->message;
  const std::string message(text.data, text.size);
  if (on_gpu && message.find("out of memory") != std::string::npos)
    throw OutOfDeviceMemory(message);
  throw std::runtime_error(message);
}

void* FrameworkMemory::data() const {
  const DLTensor& tensor = *TVMFFITensorGetDLTensorPtr(tensor_.get());
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

TVMFFIAny FrameworkMemory::release() {
  TVMFFIAny array{};
  array.type_index = kTVMFFITensor;
  array.v_obj = static_cast<TVMFFIObject*>(tensor_.release());
  return array;
}

HostResources::HostResources(Device device, Caller caller) {
  if (caller.context != nullptr) {
    context_ = *caller.context;
  } else if (device.kind == Device::Kind::kCuda) {
    context_.stream = current_stream(device);
    context_.allocate_scratch = [this, device](std::size_t bytes) {
      return scratch_.emplace_back(device, bytes).data();
    };
  } else if (caller.has_torch_threads) {
    context_.threads = TorchThreads::find();
  }
}

}  // namespace attnkit::binding
