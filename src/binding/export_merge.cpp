// The merge, for Python.
#include <vector>

#include "attnkit/merge.h"
#include "binding/exports.h"
#include "binding/host.h"

namespace attnkit::binding {
namespace {

std::vector<Partial> read_partials(Arguments& arguments, std::int64_t count) {
  std::vector<Partial> parts(count);
  for (Partial& part : parts) part.out = arguments.tensor("outs");
  for (Partial& part : parts) part.lse = arguments.tensor("lses");
  return parts;
}

TVMFFIAny call_merge(Arguments& arguments) {
  const Lender lender = arguments.lender();
  const std::vector<Partial> parts = read_partials(arguments, arguments.integer("count"));
  const Partial merged{arguments.tensor("out"), arguments.tensor("lse")};
  HostResources host(merged.out.device, lender);
  merge(parts, merged, host.context());
  return {};
}

TVMFFIAny call_merge_backward(Arguments& arguments) {
  const Lender lender = arguments.lender();
  const std::int64_t count = arguments.integer("count");
  const std::vector<Partial> parts = read_partials(arguments, count);
  const Partial d_merged{arguments.tensor("d_out"), arguments.tensor("d_lse")};
  HostResources host(d_merged.out.device, lender);
  merge_backward(parts, d_merged, read_partials(arguments, count), host.context());
  return {};
}

}  // namespace

ATTNKIT_EXPORT(merge)
ATTNKIT_EXPORT(merge_backward)

}  // namespace attnkit::binding
