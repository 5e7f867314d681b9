// Streams, threads and the build, for Python.
#include <limits>

#include "binding/exports.h"
#include "binding/host.h"
#include "core/backend.h"
#include "core/checks.h"

namespace attnkit::binding {
namespace {

TVMFFIAny call_current_stream(Arguments& arguments) {
  return to_any(reinterpret_cast<std::intptr_t>(current_stream(arguments.tensor("array").device)));
}

TVMFFIAny call_set_num_threads(Arguments& arguments) {
  const std::int64_t count = arguments.integer("count");
  if (count < 0 || count > std::numeric_limits<int>::max()) {
    refuse("count", "a positive number of threads, or 0 for the default", text(count));
  }
  set_num_threads(static_cast<int>(count));
  return {};
}

TVMFFIAny call_num_threads(Arguments& /*arguments*/) { return to_any(num_threads()); }

TVMFFIAny call_inventory(Arguments& /*arguments*/) {
#ifdef ATTNKIT_WITH_CUDA
  return to_any(cpu_backend().inventory() + cuda_backend().inventory());
#else
  return to_any(cpu_backend().inventory() + "CUDA\tnot in this build\n");
#endif
}

}  // namespace

ATTNKIT_EXPORT(inventory)
ATTNKIT_EXPORT(current_stream)
ATTNKIT_EXPORT(set_num_threads)
ATTNKIT_EXPORT(num_threads)

}  // namespace attnkit::binding
