// Checks of the values that a call on a KV cache is given, where the host can read them.
#pragma once

#include <span>

#include "core/cache/writes.h"

namespace attnkit {

/// Throws unless this entry of the block table names a page of the cache.
void check_page(const CacheIndex& index, int sequence, int ordinal);

/// Checks the lengths, scales and block table, as far as each is in the host's memory. Which pages
/// a mask other than the band reads is left to the backend, and on the CPU the whole table is.
/// `queries` has each sequence's index and q_len, which is 0 if it is not known.
void check_cache_values(const CacheProblem& problem, std::span<const Sequence> queries);

/// Throws if a sequence appends to a slot that the call also uses for another key. The lengths, and
/// the pages that are appended to, have been checked.
void check_appends(const CacheProblem& problem, std::span<const Sequence> sequences, Sight sight);

}  // namespace attnkit
