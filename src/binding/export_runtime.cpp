// Streams and threads, for Python.
#include <limits>

#include "binding/exports.h"
#include "binding/host.h"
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

}  // namespace

ATTNKIT_EXPORT(current_stream)
ATTNKIT_EXPORT(set_num_threads)
ATTNKIT_EXPORT(num_threads)

}  // namespace attnkit::binding
