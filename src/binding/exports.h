// How a function reaches python/attnkit. Those that take arrays start with a flag that lends them
// PyTorch's threads.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <string>

#include "binding/arguments.h"

namespace attnkit::binding {

TVMFFIAny to_any(std::int64_t value);
TVMFFIAny to_any(const std::string& value);

/// Returns tvm-ffi's status, with any exception turned into the Python one of the same meaning.
int guarded(TVMFFIAny (*function)(Arguments&), Arguments arguments, TVMFFIAny* result);

}  // namespace attnkit::binding

// tvm-ffi finds a module's functions by this prefix.
#define ATTNKIT_EXPORT(name)                                                                    \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*module*/, const TVMFFIAny* values, \
                                                     std::int32_t count, TVMFFIAny* result) {   \
    return guarded(call_##name, Arguments({values, values + count}), result);                   \
  }
