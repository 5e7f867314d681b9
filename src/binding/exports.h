// How a function reaches python/attnkit, and XLA.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "binding/arguments.h"

namespace attnkit::binding {

TVMFFIAny to_any(std::int64_t value);
TVMFFIAny to_any(const std::string& value);

using Function = TVMFFIAny (*)(Arguments&);

/// Compiled XLA programs name their functions, since they may outlive the process.
bool list_function(std::string_view name, Function function);
Function listed_function(std::string_view name);

/// Returns tvm-ffi's status, with any exception turned into the Python one of the same meaning.
int guarded(Function function, std::span<const TVMFFIAny> words, TVMFFIAny* result);

}  // namespace attnkit::binding

// Starts the definition of a function that reads `arguments`. tvm-ffi finds it by its prefix.
#define ATTNKIT_EXPORT(name)                                                                    \
  static TVMFFIAny call_##name(Arguments& arguments);                                           \
  [[maybe_unused]] static const bool is_listed_##name = list_function(#name, call_##name);      \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*module*/, const TVMFFIAny* values, \
                                                     std::int32_t count, TVMFFIAny* result) {   \
    return guarded(call_##name, {values, values + count}, result);                              \
  }                                                                                             \
  static TVMFFIAny call_##name([[maybe_unused]] Arguments& arguments)
