#include "binding/exports.h"

#include <map>
#include <new>

#include "attnkit/error.h"
#include "binding/host.h"
#include "core/dispatch.h"

namespace attnkit::binding {
namespace {

/// tvm-ffi's shortcut for this collects a native backtrace, which takes seconds beside PyTorch.
void raise_in_python(std::string_view kind, std::string_view message) {
  const TVMFFIByteArray kind_bytes{kind.data(), kind.size()}, no_backtrace{"", 0};
  const TVMFFIByteArray message_bytes{message.data(), message.size()};
  TVMFFIObjectHandle error = nullptr;
  if (TVMFFIErrorCreate(&kind_bytes, &message_bytes, &no_backtrace, &error) != 0) return;
  TVMFFIErrorSetRaised(error);
  TVMFFIObjectDecRef(error);
}

std::map<std::string_view, Function>& functions() {
  static std::map<std::string_view, Function> by_name;
  return by_name;
}

}  // namespace

bool list_function(std::string_view name, Function function) {
  return functions().emplace(name, function).second;
}

Function listed_function(std::string_view name) { return functions().at(name); }

TVMFFIAny to_any(std::int64_t value) {
  TVMFFIAny result{};
  result.type_index = kTVMFFIInt;
  result.v_int64 = value;
  return result;
}

TVMFFIAny to_any(const std::string& value) {
  const TVMFFIByteArray bytes{value.data(), value.size()};
  TVMFFIAny result{};
  if (TVMFFIStringFromByteArray(&bytes, &result) != 0) throw AlreadyRaised{};
  return result;
}

int guarded(Function function, std::span<const TVMFFIAny> words, TVMFFIAny* result) {
  try {
    Arguments arguments(words);
    try {
      *result = function(arguments);
    } catch (const ArgumentsPassed&) {
      *result = {};
    }
    arguments.refuse_unread();
    return 0;
  } catch (const AlreadyRaised&) {
    return -1;
  } catch (const ValueError& error) {
    raise_in_python("ValueError", error.what());
  } catch (const TypeError& error) {
    raise_in_python("TypeError", error.what());
  } catch (const Unsupported& error) {
    raise_in_python("NotImplementedError", error.what());
  } catch (const OutOfDeviceMemory& error) {
    raise_in_python("OutOfDeviceMemory", error.what());
  } catch (const std::bad_alloc&) {
    raise_in_python("MemoryError", "attnkit ran out of host memory");
  } catch (const std::exception& error) {
    raise_in_python("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace attnkit::binding
