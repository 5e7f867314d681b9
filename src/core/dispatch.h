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

inline std::unique_ptr<Backend> backend_for(Device device, const Context& context,
                                            bool fp64_arithmetic = false) {
  if (device == kNoDevice) throw ArgumentsPassed{};
  if (device.kind == Device::Kind::kCpu) return cpu_backend(context, fp64_arithmetic);
#ifdef ATTNKIT_WITH_CUDA
  return cuda_backend(context, device);
#else
  throw Unsupported("this attnkit was built without CUDA; install it again with nvcc on the PATH");
#endif
}

inline const AttentionProblem& attention_of(const AttentionProblem& problem) { return problem; }
const AttentionProblem& attention_of(const auto& problem) { return problem.attention; }

/// The problem's backend, once the values in its index arrays have been checked.
std::unique_ptr<Backend> checked_backend(const auto& problem, Device device, const Context& context,
                                         bool fp64_arithmetic = false) {
  const bool is_outline = device == kNoDevice;
  auto backend = backend_for(is_outline ? Device{} : device, context, fp64_arithmetic);
  check_index_values(problem, *backend);
  if (is_outline) throw ArgumentsPassed{};
  return backend;
}

std::unique_ptr<Backend> checked_backend(const auto& problem, const Context& context) {
  const AttentionProblem& of = attention_of(problem);
  return checked_backend(problem, of.q.device, context, of.fp64_arithmetic);
}

/// What the backend says of the problem, or the reason why it is unsupported.
std::string explanation(const auto& problem, const Context& context) {
  try {
    return checked_backend(problem, context)->explain(problem);
  } catch (const Unsupported& reason) {
    return std::string("unsupported: ") + reason.what();
  }
}

}  // namespace attnkit
