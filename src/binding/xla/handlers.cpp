// Lets XLA call the exported functions on its own buffers, stream and allocator.
//
// A call's `words` attribute holds a pair for each argument after the `names`: tvm-ffi's type index
// and the bits of a scalar, or kOperand or kResult and an index. Its `origins` give, for each
// result, the operand whose values it starts with, or -1.
#include <xla/ffi/api/ffi.h>

#include <cstdint>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "binding/exports.h"
#include "core/checks.h"
#include "core/dispatch.h"

namespace attnkit::binding {
namespace {

namespace ffi = xla::ffi;
using Words = ffi::Span<const std::int64_t>;

constexpr int kOperand = -1, kResult = -2;

/// XLA refuses to promise more than 16.
constexpr std::size_t kScratchAlignment = 256, kPromisedAlignment = 16;

DLDataType dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::DataType::PRED:
      return {kDLBool, 8, 1};
    case ffi::DataType::S32:
      return {kDLInt, 32, 1};
    case ffi::DataType::S64:
      return {kDLInt, 64, 1};
    case ffi::DataType::F8E4M3FN:
      return {kDLFloat8_e4m3fn, 8, 1};
    case ffi::DataType::BF16:
      return {kDLBfloat, 16, 1};
    case ffi::DataType::F16:
      return {kDLFloat, 16, 1};
    case ffi::DataType::F32:
      return {kDLFloat, 32, 1};
    case ffi::DataType::F64:
      return {kDLFloat, 64, 1};
    default:
      refuse<TypeError>("array", "a dtype that attnkit takes", text("XLA's ", type));
  }
}

DLTensor tensor_of(const ffi::AnyBuffer& buffer, DLDevice device) {
  DLTensor tensor{};
  tensor.data = buffer.untyped_data();
  tensor.device = device;
  // JAX usually has no 64-bit integers, so a seed comes as its two halves.
  if (buffer.element_type() == ffi::DataType::U32 && buffer.element_count() == 2) {
    tensor.dtype = dtype_of(ffi::DataType::S64);
    return tensor;
  }
  tensor.dtype = dtype_of(buffer.element_type());
  tensor.ndim = static_cast<int>(buffer.dimensions().size());
  tensor.shape = const_cast<std::int64_t*>(buffer.dimensions().begin());
  return tensor;
}

/// What XLA gives a handler, as the argument list of an exported function.
class Call {
 public:
  Call(std::string_view names, Words words, ffi::RemainingArgs operands, ffi::RemainingRets results,
       DLDevice device, Context& context)
      : names_(names) {
    tensors_.reserve(words.size() / 2);
    add(kTVMFFIOpaquePtr).v_ptr = &context;
    add(kTVMFFIInt).v_int64 = reinterpret_cast<std::intptr_t>(names_.c_str());
    for (std::size_t at = 0; at + 1 < words.size(); at += 2) {
      const std::int64_t kind = words[at], value = words[at + 1];
      if (kind == kOperand) {
        add(operands.get<ffi::AnyBuffer>(value).value(), device);
      } else if (kind == kResult) {
        add(*results.get<ffi::AnyBuffer>(value).value(), device);
      } else {
        add(static_cast<int>(kind)).v_int64 = value;
      }
    }
  }

  [[nodiscard]] Arguments arguments() const { return Arguments(values_); }

 private:
  TVMFFIAny& add(int type_index) {
    values_.emplace_back().type_index = type_index;
    return values_.back();
  }

  void add(const ffi::AnyBuffer& buffer, DLDevice device) {
    add(kTVMFFIDLTensorPtr).v_ptr = &tensors_.emplace_back(tensor_of(buffer, device));
  }

  std::string names_;
  std::vector<DLTensor> tensors_;
  std::vector<TVMFFIAny> values_;
};

/// A result normally is its origin's buffer. But inside a loop, XLA may point the two at slices of
/// different arrays.
void start_results(Words origins, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   DLDevice place, const Context& context) {
  const Device device = device_of("results", place);
  for (std::size_t at = 0; at < origins.size(); ++at) {
    if (origins[at] < 0) continue;
    const ffi::AnyBuffer from = operands.get<ffi::AnyBuffer>(origins[at]).value();
    void* to = results.get<ffi::AnyBuffer>(at).value()->untyped_data();
    if (to == from.untyped_data() || from.size_bytes() == 0) continue;
    backend_for(device, context)->copy_bytes(to, from.untyped_data(), from.size_bytes());
  }
}

ffi::Error run(std::string_view function, std::string_view names, Words words, Words origins,
               ffi::RemainingArgs operands, ffi::RemainingRets results, DLDevice device,
               Context context) {
  try {
    start_results(origins, operands, results, device, context);
    const Call call(names, words, operands, results, device, context);
    Arguments arguments = call.arguments();
    listed_function(function)(arguments);
    return ffi::Error::Success();
  } catch (const ValueError& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const Unsupported& error) {
    return {ffi::ErrorCode::kUnimplemented, error.what()};
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "attnkit ran out of scratch memory"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

ffi::Error run_on_cpu(std::string_view function, std::string_view names, Words words, Words origins,
                      ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return run(function, names, words, origins, operands, results, {kDLCPU, 0}, {});
}

ffi::Error run_on_gpu(std::string_view function, std::string_view names, Words words, Words origins,
                      ffi::RemainingArgs operands, ffi::RemainingRets results, std::int32_t ordinal,
                      void* stream, ffi::ScratchAllocator scratch) {
  const auto allocate = [&scratch](std::size_t bytes) {
    std::size_t space = bytes + kScratchAlignment;
    std::optional<void*> memory = scratch.Allocate(space, kPromisedAlignment);
    if (!memory) throw std::bad_alloc();
    return std::align(kScratchAlignment, bytes, *memory, space);
  };
  return run(function, names, words, origins, operands, results, {kDLCUDA, ordinal},
             {.stream = stream, .allocate_scratch = allocate});
}

auto common_binding() {
  return ffi::Ffi::Bind()
      .Attr<std::string_view>("function")
      .Attr<std::string_view>("names")
      .Attr<Words>("words")
      .Attr<Words>("origins")
      .RemainingArgs()
      .RemainingRets();
}

XLA_FFI_DEFINE_HANDLER(kCpuHandler, run_on_cpu, common_binding());
XLA_FFI_DEFINE_HANDLER(kGpuHandler, run_on_gpu,
                       common_binding()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::PlatformStream<void*>>()
                           .Ctx<ffi::ScratchAllocator>());

}  // namespace

ATTNKIT_EXPORT(xla_handler) {
  const auto handler = arguments["gpu"].flag() ? kGpuHandler : kCpuHandler;
  return to_any(reinterpret_cast<std::intptr_t>(handler));
}

}  // namespace attnkit::binding
