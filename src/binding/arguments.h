// Reads the arguments of a tvm-ffi call by name.
//
// A call holds a `Caller`, the address of a C string of names with spaces between them, and a value
// for each name. Values without names may follow, such as the words of a mask.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "attnkit/cache.h"
#include "attnkit/mask.h"
#include "attnkit/tensor.h"
#include "binding/host.h"

namespace attnkit::binding {

/// `name` is for error messages.
Device device_of(std::string_view name, DLDevice device);

/// One argument. If it was left out, it reads as None, or as false.
struct Value {
  std::string_view name;
  const TVMFFIAny* word = nullptr;

  [[nodiscard]] bool is_given() const { return word != nullptr; }
  [[nodiscard]] bool flag() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] double number() const;
  /// A dtype before the array replaces its own: that is how ml_dtypes' types cross DLPack.
  /// A dtype before a shape stands for an array that has no memory yet.
  [[nodiscard]] TensorView tensor() const;

  [[nodiscard]] std::optional<std::int64_t> optional_integer() const;
  [[nodiscard]] std::optional<double> optional_number() const;
  [[nodiscard]] OptionalTensor optional_tensor() const;
  /// An array of five axes, whose first two become one.
  [[nodiscard]] OptionalTensor optional_flattened_tensor() const;
  /// None, a number or an array.
  [[nodiscard]] CacheScale cache_scale() const;
};

/// Starts each node of a mask. Saved programs hold these numbers, as masks/_nodes.py has them.
enum class MaskCode : std::uint8_t {
  kWindow,
  kRanges,
  kPrefix,
  kDocuments,
  kBlocks,
  kBoth,
  kEither,
  kTree,
  kSelected,
  kRectangles,
  kOnlyFor
};

class Arguments {
 public:
  explicit Arguments(std::span<const TVMFFIAny> words);

  /// Each name can be read once.
  Value operator[](std::string_view name);
  /// The next value that has no name. This `name` is for error messages.
  Value next(std::string_view name);
  /// All values that have no name: a postfix expression of MaskCodes, each with its arguments.
  Mask mask();

  /// The caller's stream, threads and scratch memory, which lives as long as this object.
  const Context& context(Device device) { return host_.emplace(device, caller_).context(); }

  /// Keeps an option from being ignored in silence.
  void refuse_unread() const;

 private:
  Mask mask_leaf(MaskCode code);
  MaskExtent mask_extent(std::string_view name);

  Caller caller_;
  std::vector<Value> unread_;
  std::span<const TVMFFIAny> unnamed_;
  std::optional<HostResources> host_;
};

}  // namespace attnkit::binding
