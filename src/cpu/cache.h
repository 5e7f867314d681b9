// Writing to a KV cache, and what a call on one does before it attends.
#pragma once

#include "attnkit/context.h"
#include "cpu/key_source.h"
#include "cpu/visibility.h"

namespace attnkit::cpu {

/// Throws unless the table names a page wherever a token is appended or some query sees one,
/// and each new token has a slot of its own.
void check_pages(const CacheProblem& problem, const KeySource& source, const PlannedMask& mask);

/// Writes the new tokens, if there are any, to the end of each sequence. Allocates nothing.
void append(const CacheProblem& problem, const KeySource& source, const Context& context);

/// The slots have been checked.
void write_cache(const CacheWriteProblem& problem, const Context& context);

}  // namespace attnkit::cpu
