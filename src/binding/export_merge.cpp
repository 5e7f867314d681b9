// The merge, for Python.
#include <vector>

#include "attnkit/merge.h"
#include "binding/exports.h"

namespace attnkit::binding {
namespace {

/// The parts have no names: every out comes first, then every lse.
std::vector<Partial> read_partials(Arguments& arguments, std::int64_t count) {
  std::vector<Partial> parts(count);
  for (Partial& part : parts) part.out = arguments.next("outs").tensor();
  for (Partial& part : parts) part.lse = arguments.next("lses").tensor();
  return parts;
}

}  // namespace

ATTNKIT_EXPORT(merge) {
  const std::vector<Partial> parts = read_partials(arguments, arguments["count"].integer());
  const Partial merged{arguments["out"].tensor(), arguments["lse"].tensor()};
  merge(parts, merged, arguments.context(merged.out.device));
  return {};
}

ATTNKIT_EXPORT(merge_backward) {
  const std::int64_t count = arguments["count"].integer();
  const std::vector<Partial> parts = read_partials(arguments, count);
  const Partial d_merged{arguments["d_out"].tensor(), arguments["d_lse"].tensor()};
  merge_backward(parts, d_merged, read_partials(arguments, count),
                 arguments.context(d_merged.out.device));
  return {};
}

}  // namespace attnkit::binding
