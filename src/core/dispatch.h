// Picks the backend for a problem.
#pragma once

#include <string>

#include "attnkit/error.h"
#include "core/backend.h"
#include "core/index_checks.h"

namespace attnkit {

/// Of arrays that are only outlined, such as those that a tracing framework has yet to compute. A
/// call on them ends in `ArgumentsPassed`, after every check that reads none of their values. Host
/// arrays may stand beside them, to have their values checked before they go to a device.
inline constexpr Device kNoDevice{Device::Kind::kCpu, -1};
struct ArgumentsPassed {};

inline const Backend& backend_for(Device device) {
  if (device == kNoDevice) throw ArgumentsPassed{};
  if (device.kind == Device::Kind::kCpu) return cpu_backend();
#ifdef ATTNKIT_WITH_CUDA
  return cuda_backend();
#else
  throw Unsupported("this attnkit was built without CUDA; install it again with nvcc on the PATH");
#endif
}

/// The backend of `device`, once the values in the problem's index arrays have been checked.
template <class Problem>
const Backend& checked_backend(Device device, const Problem& problem, const Context& context) {
  check_index_values(problem, backend_for(device == kNoDevice ? Device{} : device), context);
  return backend_for(device);
}

/// What `explain()` returns, or the reason why the call that it explains is unsupported.
template <class Explain>
std::string explanation(Explain explain) {
  try {
    return explain();
  } catch (const Unsupported& reason) {
    return std::string("unsupported: ") + reason.what();
  }
}

}  // namespace attnkit
