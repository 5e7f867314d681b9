#include "binding/arguments.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <string>
#include <utility>

#include "core/checks.h"
#include "core/dispatch.h"

namespace attnkit::binding {
namespace {

constexpr std::size_t kUsualNameCount = 24;

int type_of(const TVMFFIAny* word) { return word != nullptr ? word->type_index : kTVMFFINone; }

bool is_array(int type_index) {
  return type_index == kTVMFFITensor || type_index == kTVMFFIDLTensorPtr;
}

std::string kind_of(const TVMFFIAny* word) {
  switch (type_of(word)) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIBool:
      return "a bool";
    case kTVMFFIFloat:
      return text("the float ", word->v_float64);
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

TensorView view_of(std::string_view name, const DLTensor& tensor) {
  if (tensor.ndim > TensorView::kMaxRank) {
    refuse(name, "at most 4 axes", text("shape ", Extents(tensor.shape, tensor.ndim)));
  }
  TensorView view{static_cast<char*>(tensor.data) + tensor.byte_offset,
                  dtype_of(name, tensor.dtype), device_of(name, tensor.device), tensor.ndim};
  std::copy_n(tensor.shape, view.rank, view.shape.begin());
  if (tensor.strides == nullptr) return packed(view);
  std::copy_n(tensor.strides, view.rank, view.strides.begin());
  return view;
}

TensorView flattened_view_of(std::string_view name, DLTensor tensor) {
  const Extents shape(tensor.shape, tensor.ndim);
  const std::int64_t* strides = tensor.strides;
  if (tensor.ndim != TensorView::kMaxRank + 1) refuse(name, "5 axes", text("shape ", shape));
  --tensor.ndim;
  ++tensor.shape;
  if (strides != nullptr) ++tensor.strides;
  TensorView view = view_of(name, tensor);
  view.shape[0] *= shape[0];
  if (strides == nullptr || shape[0] == 1 || view.elements() == 0) return view;
  if (shape[1] == 1) view.strides[0] = strides[0];
  if (view.strides[0] * shape[1] != strides[0]) {
    refuse(name, "two leading axes that can be viewed as one", "other strides");
  }
  return view;
}

TensorView read_array(const Value& value, const auto& to_view) {
  const bool tagged = type_of(value.word) == kTVMFFIDataType;
  const TVMFFIAny* array = tagged ? value.word + 1 : value.word;
  if (tagged && type_of(array) == kTVMFFIShape) {
    alignas(std::max_align_t) static char never_read;
    const TVMFFIShapeCell shape = *TVMFFIShapeGetCellPtr(array->v_obj);
    DLTensor tensor{};
    tensor.data = &never_read;
    tensor.device = {kDLCPU, 0};
    tensor.ndim = static_cast<int>(shape.size);
    tensor.dtype = value.word->v_dtype;
    tensor.shape = const_cast<std::int64_t*>(shape.data);
    TensorView view = to_view(value.name, tensor);
    view.device = kNoDevice;
    return view;
  }
  if (!is_array(type_of(array))) refuse<TypeError>(value.name, "an array", kind_of(array));
  DLTensor tensor = type_of(array) == kTVMFFITensor ? *TVMFFITensorGetDLTensorPtr(array->v_obj)
                                                    : *static_cast<const DLTensor*>(array->v_ptr);
  if (tagged) tensor.dtype = value.word->v_dtype;
  return to_view(value.name, tensor);
}

}  // namespace

Device device_of(std::string_view name, DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA) return {Device::Kind::kCuda, device.device_id};
  refuse(name, "an array on the CPU or a CUDA device",
         text("DLPack device type ", static_cast<int>(device.device_type)));
}

bool Value::flag() const {
  if (!is_given()) return false;
  if (type_of(word) != kTVMFFIBool) refuse<TypeError>(name, "a bool", kind_of(word));
  return word->v_int64 != 0;
}

std::int64_t Value::integer() const {
  if (type_of(word) != kTVMFFIInt) refuse<TypeError>(name, "a 64-bit integer", kind_of(word));
  return word->v_int64;
}

double Value::number() const {
  if (type_of(word) == kTVMFFIInt) return static_cast<double>(word->v_int64);
  if (type_of(word) != kTVMFFIFloat) refuse<TypeError>(name, "a number", kind_of(word));
  return word->v_float64;
}

TensorView Value::tensor() const { return read_array(*this, view_of); }

std::optional<std::int64_t> Value::optional_integer() const {
  if (type_of(word) == kTVMFFINone) return std::nullopt;
  return integer();
}

std::optional<double> Value::optional_number() const {
  if (type_of(word) == kTVMFFINone) return std::nullopt;
  return number();
}

OptionalTensor Value::optional_tensor() const {
  if (type_of(word) == kTVMFFINone) return std::nullopt;
  return tensor();
}

OptionalTensor Value::optional_flattened_tensor() const {
  if (type_of(word) == kTVMFFINone) return std::nullopt;
  return read_array(*this, flattened_view_of);
}

CacheScale Value::cache_scale() const {
  if (type_of(word) == kTVMFFINone) return {};
  if (is_array(type_of(word)) || type_of(word) == kTVMFFIDataType) return {.per_head = tensor()};
  return {.factor = number()};
}

Arguments::Arguments(std::span<const TVMFFIAny> words) : unnamed_(words) {
  const TVMFFIAny& caller = *next("caller").word;
  if (caller.type_index == kTVMFFIOpaquePtr) {
    caller_.context = static_cast<const Context*>(caller.v_ptr);
  } else {
    caller_.has_torch_threads = caller.v_int64 != 0;
  }
  unread_.reserve(kUsualNameCount);
  std::string_view names = std::bit_cast<const char*>(next("names").integer());
  while (!names.empty()) {
    const std::string_view name = names.substr(0, names.find(' '));
    unread_.push_back(next(name));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
  }
}

Value Arguments::operator[](std::string_view name) {
  const auto found = std::ranges::find(unread_, name, &Value::name);
  if (found == unread_.end()) return {name};
  const Value value = std::exchange(*found, unread_.back());
  unread_.pop_back();
  return value;
}

Value Arguments::next(std::string_view name) {
  const std::size_t count = !unnamed_.empty() && unnamed_[0].type_index == kTVMFFIDataType ? 2 : 1;
  if (unnamed_.size() < count) refuse<TypeError>(name, "a value", "too few arguments");
  return {name, std::exchange(unnamed_, unnamed_.subspan(count)).data()};
}

void Arguments::refuse_unread() const {
  if (unread_.empty()) return;
  refuse<TypeError>(unread_[0].name, "an argument that the native function reads", "another");
}

MaskExtent Arguments::mask_extent(std::string_view name) {
  return {.rows = next(name).integer(), .keys = next(name).integer()};
}

Mask Arguments::mask_leaf(MaskCode code) {
  switch (code) {
    case MaskCode::kWindow: {
      const auto left = next("mask window left").optional_integer();
      const auto right = next("mask window right").optional_integer();
      const bool top_left = next("mask align").flag();
      return Mask::window(left, right, top_left ? Alignment::kTopLeft : Alignment::kBottomRight);
    }
    case MaskCode::kRanges: {
      const OptionalTensor start = next("mask start").optional_tensor();
      const TensorView end = next("mask end").tensor();
      return start ? Mask::ranges(*start, end) : Mask::row_ends(end);
    }
    case MaskCode::kPrefix:
      return Mask::prefix_lm(next("mask lengths").tensor());
    case MaskCode::kDocuments:
      return Mask::documents(next("mask ids").tensor());
    case MaskCode::kBlocks: {
      const TensorView visible = next("mask").tensor();
      return Mask::blocks(visible, next("mask block_size").integer());
    }
    case MaskCode::kRectangles: {
      const TensorView visible = next("mask").tensor();
      return Mask::blocks(visible, mask_extent("mask block_size"));
    }
    case MaskCode::kSelected: {
      const TensorView indices = next("mask indices").tensor();
      return Mask::selected(indices, next("mask block_size").integer());
    }
    case MaskCode::kTree:
      return Mask::tree(next("mask tree").tensor());
    default:
      refuse("mask", "a well-formed expression", text("node kind ", static_cast<int>(code)));
  }
}

Mask Arguments::mask() {
  std::vector<Mask> stack;
  while (!unnamed_.empty()) {
    const auto code = static_cast<MaskCode>(next("mask").integer());
    if (stack.size() >= 2 && (code == MaskCode::kBoth || code == MaskCode::kEither)) {
      const Mask second = std::move(stack.back());
      stack.pop_back();
      stack.back() = code == MaskCode::kBoth ? stack.back() & second : stack.back() | second;
    } else if (!stack.empty() && code == MaskCode::kOnlyFor) {
      stack.back() = stack.back().only_for(mask_extent("mask lengths"));
    } else {
      stack.push_back(mask_leaf(code));
    }
  }
  return stack.empty() ? Mask() : std::move(stack.back());
}

}  // namespace attnkit::binding
