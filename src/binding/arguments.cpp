#include "binding/arguments.h"

#include <cstddef>
#include <string>
#include <vector>

#include "core/checks.h"
#include "core/dispatch.h"

namespace attnkit::binding {
namespace {

using Kind = Mask::Node::Kind;

bool is_array(int type_index) {
  return type_index == kTVMFFITensor || type_index == kTVMFFIDLTensorPtr;
}

std::string kind_of(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIBool:
      return "a bool";
    case kTVMFFIFloat:
      return text("the float ", value.v_float64);
    case kTVMFFISmallStr:
    case kTVMFFIStr:
    case kTVMFFIRawStr:
      return "a string";
    case kTVMFFITensor:
      return "an array";
    case kTVMFFIArray:
      return "a sequence";
    default:
      return "another kind of object";
  }
}

std::string name_of(DLDataType dtype) {
  const int bits = dtype.bits;
  if (dtype.code == kDLInt) return text("int", bits);
  if (dtype.code == kDLUInt) return text("uint", bits);
  if (bits == 8) return "another 8-bit float";
  return text(dtype.code == kDLComplex ? "complex" : "float", bits);
}

DType dtype_of(std::string_view name, DLDataType dtype) {
  const auto is = [&](int code, int bits) { return dtype.code == code && dtype.bits == bits; };
  if (is(kDLBfloat, 16)) return DType::kBFloat16;
  if (is(kDLFloat, 16)) return DType::kFloat16;
  if (is(kDLFloat, 32)) return DType::kFloat32;
  if (is(kDLFloat, 64)) return DType::kFloat64;
  if (is(kDLInt, 32)) return DType::kInt32;
  if (is(kDLInt, 64)) return DType::kInt64;
  if (is(kDLFloat8_e4m3fn, 8)) return DType::kFloat8E4M3;
  if (is(kDLBool, 8)) return DType::kBool;
  refuse<TypeError>(name,
                    "dtype float16, bfloat16, float32 or float64 for values, int32 or int64 for "
                    "indices, bool for a mask, or float8_e4m3fn for a KV cache",
                    name_of(dtype));
}

TensorView view_of(std::string_view name, const DLTensor& tensor, DLDataType dtype) {
  if (tensor.ndim > TensorView::kMaxRank) {
    refuse(name, "at most 4 axes", text("shape ", Extents(tensor.shape, tensor.ndim)));
  }
  TensorView view{static_cast<char*>(tensor.data) + tensor.byte_offset, dtype_of(name, dtype),
                  device_of(name, tensor.device), tensor.ndim};
  std::int64_t packed_stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = tensor.strides != nullptr ? tensor.strides[axis] : packed_stride;
    packed_stride *= tensor.shape[axis];
  }
  return view;
}

TensorView view_without_memory(std::string_view name, TVMFFIShapeCell shape, DLDataType dtype) {
  alignas(std::max_align_t) static char never_read;
  DLTensor tensor{};
  tensor.data = &never_read;
  tensor.device = {kDLCPU, 0};
  tensor.ndim = static_cast<int>(shape.size);
  tensor.shape = const_cast<std::int64_t*>(shape.data);
  TensorView view = view_of(name, tensor, dtype);
  view.device = kNoDevice;
  return view;
}

}  // namespace

Device device_of(std::string_view name, DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA) return {Device::Kind::kCuda, device.device_id};
  refuse(name, "an array on the CPU or a CUDA device",
         text("DLPack device type ", static_cast<int>(device.device_type)));
}

const TVMFFIAny& Arguments::next(std::string_view name) {
  if (values_.empty()) refuse<TypeError>(name, "a value", "too few arguments");
  const TVMFFIAny& value = values_.front();
  values_ = values_.subspan(1);
  return value;
}

bool Arguments::skip_none() {
  const bool none = !values_.empty() && values_.front().type_index == kTVMFFINone;
  if (none) values_ = values_.subspan(1);
  return none;
}

Lender Arguments::lender() {
  const TVMFFIAny& value = next("lender");
  if (value.type_index == kTVMFFIOpaquePtr) return {static_cast<const Context*>(value.v_ptr)};
  return {.has_torch_threads = value.v_int64 != 0};
}

bool Arguments::flag(std::string_view name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index != kTVMFFIBool) refuse<TypeError>(name, "a bool", kind_of(value));
  return value.v_int64 != 0;
}

std::int64_t Arguments::integer(std::string_view name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index != kTVMFFIInt) refuse<TypeError>(name, "a 64-bit integer", kind_of(value));
  return value.v_int64;
}

double Arguments::number(std::string_view name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index == kTVMFFIInt) return static_cast<double>(value.v_int64);
  if (value.type_index != kTVMFFIFloat) refuse<TypeError>(name, "a number", kind_of(value));
  return value.v_float64;
}

TensorView Arguments::tensor(std::string_view name) {
  const TVMFFIAny& first = next(name);
  const bool tagged = first.type_index == kTVMFFIDataType;
  const TVMFFIAny& value = tagged ? next(name) : first;
  if (tagged && value.type_index == kTVMFFIShape) {
    return view_without_memory(name, *TVMFFIShapeGetCellPtr(value.v_obj), first.v_dtype);
  }
  if (!is_array(value.type_index)) refuse<TypeError>(name, "an array", kind_of(value));
  const DLTensor& tensor = value.type_index == kTVMFFITensor
                               ? *TVMFFITensorGetDLTensorPtr(value.v_obj)
                               : *static_cast<const DLTensor*>(value.v_ptr);
  return view_of(name, tensor, tagged ? first.v_dtype : tensor.dtype);
}

std::optional<std::int64_t> Arguments::optional_integer(std::string_view name) {
  if (skip_none()) return std::nullopt;
  return integer(name);
}

std::optional<double> Arguments::optional_number(std::string_view name) {
  if (skip_none()) return std::nullopt;
  return number(name);
}

OptionalTensor Arguments::optional_tensor(std::string_view name) {
  if (skip_none()) return std::nullopt;
  return tensor(name);
}

CacheScale Arguments::cache_scale(std::string_view name) {
  if (skip_none()) return {};
  const int kind = values_.empty() ? kTVMFFINone : values_.front().type_index;
  if (is_array(kind) || kind == kTVMFFIDataType) return {.per_head = tensor(name)};
  return {.factor = number(name)};
}

Mask Arguments::mask_leaf(Kind kind) {
  switch (kind) {
    case Kind::kWindow: {
      const auto left = optional_integer("mask window left");
      const auto right = optional_integer("mask window right");
      const bool top_left = flag("mask align");
      return Mask::window(left, right, top_left ? Alignment::kTopLeft : Alignment::kBottomRight);
    }
    case Kind::kRanges: {
      const OptionalTensor start = optional_tensor("mask start");
      const TensorView end = tensor("mask end");
      return start ? Mask::ranges(*start, end) : Mask::row_ends(end);
    }
    case Kind::kPrefix:
      return Mask::prefix_lm(tensor("mask lengths"));
    case Kind::kDocuments:
      return Mask::documents(tensor("mask ids"));
    case Kind::kBlocks: {
      const TensorView visible = tensor("mask");
      return Mask::blocks(visible, integer("mask block_size"));
    }
    case Kind::kTree:
      return Mask::tree(tensor("mask tree"));
    default:
      refuse("mask", "a well-formed expression", text("node kind ", static_cast<int>(kind)));
  }
}

Mask Arguments::mask() {
  std::vector<Mask> stack;
  while (!values_.empty()) {
    const auto kind = static_cast<Kind>(integer("mask"));
    if (stack.size() >= 2 && (kind == Kind::kBoth || kind == Kind::kEither)) {
      const Mask second = std::move(stack.back());
      stack.pop_back();
      stack.back() = kind == Kind::kBoth ? stack.back() & second : stack.back() | second;
    } else {
      stack.push_back(mask_leaf(kind));
    }
  }
  return stack.empty() ? Mask() : std::move(stack.back());
}

}  // namespace attnkit::binding
