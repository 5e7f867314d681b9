// Streams, threads and the build, for Python.
#include <limits>

#include "binding/exports.h"
#include "binding/host.h"
#include "core/backend.h"
#include "core/checks.h"

namespace attnkit::binding {

ATTNKIT_EXPORT(current_stream) {
  return to_any(
      reinterpret_cast<std::intptr_t>(current_stream(arguments["array"].tensor().device)));
}

ATTNKIT_EXPORT(set_num_threads) {
  const std::int64_t count = arguments["count"].integer();
  if (count < 0 || count > std::numeric_limits<int>::max()) {
    refuse("count", "a positive number of threads, or 0 for the default", text(count));
  }
  set_num_threads(static_cast<int>(count));
  return {};
}

ATTNKIT_EXPORT(num_threads) { return to_any(num_threads()); }

ATTNKIT_EXPORT(inventory) {
#ifdef ATTNKIT_WITH_CUDA
  return to_any(cpu_inventory() + cuda_inventory());
#else
  return to_any(cpu_inventory() + "CUDA\tnot in this build\n");
#endif
}

}  // namespace attnkit::binding
