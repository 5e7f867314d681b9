// Reads the flat argument list of a tvm-ffi call, left to right.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "attnkit/cache.h"
#include "attnkit/mask.h"
#include "attnkit/tensor.h"
#include "binding/host.h"

namespace attnkit::binding {

/// Each `name` is for error messages.
Device device_of(std::string_view name, DLDevice device);

class Arguments {
 public:
  explicit Arguments(std::span<const TVMFFIAny> values) : values_(values) {}

  /// A pointer to a `Context`, or a flag that lends PyTorch's threads.
  Lender lender();
  bool flag(std::string_view name);
  std::int64_t integer(std::string_view name);
  double number(std::string_view name);
  /// A dtype before the array replaces its own: that is how ml_dtypes' types cross DLPack.
  /// A dtype before a shape stands for an array that has no memory yet.
  TensorView tensor(std::string_view name);

  std::optional<std::int64_t> optional_integer(std::string_view name);
  std::optional<double> optional_number(std::string_view name);
  OptionalTensor optional_tensor(std::string_view name);
  /// None, a number or an array.
  CacheScale cache_scale(std::string_view name);

  /// All that remains: a postfix expression of node kinds, each followed by its own arguments.
  Mask mask();

 private:
  const TVMFFIAny& next(std::string_view name);
  bool skip_none();
  Mask mask_leaf(Mask::Node::Kind kind);

  std::span<const TVMFFIAny> values_;
};

}  // namespace attnkit::binding
