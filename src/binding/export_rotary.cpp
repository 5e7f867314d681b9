// The rotary step, for attnkit.compat.
#include "binding/exports.h"
#include "core/rotary/rotary.h"

namespace attnkit::binding {

ATTNKIT_EXPORT(rotary_step) {
  const RotaryInputs inputs{arguments["q"].tensor(), arguments["k"].tensor(),
                            arguments["rotary_cos"].tensor(), arguments["rotary_sin"].tensor(),
                            arguments["cache_seqlens"].tensor()};
  const RotaryResults results{arguments["turned_q"].tensor(), arguments["turned_k"].tensor(),
                              arguments["checked_lengths"].tensor()};
  const RotaryOptions options{arguments["interleaved"].flag(), arguments["queries_advance"].flag()};
  rotary_step(inputs, results, options, arguments.context(inputs.q.device));
  return {};
}

}  // namespace attnkit::binding
