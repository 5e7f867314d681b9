// Checks that calls on a cache share. Values are checked where the host can read them.
#pragma once

#include <span>

#include "core/cache/writes.h"
#include "core/checks.h"
#include "core/overlap.h"

namespace attnkit {

/// A cache has the dtype of the `tokens` that it meets, or is fp8 if they have 16 bits.
void expect_cache_dtype(const Argument& cache, const Argument& tokens);

/// Checks the scale of a 4-D `cache`, on the device of `leader`. Its array becomes [kv_heads].
CacheScale describe_scale(std::string_view name, CacheScale scale, const Argument& leader,
                          const TensorView& cache);

/// Throws if `updated` shares memory with an input of the call other than the caches.
void expect_inputs_apart(const UpdatedArray& updated, const CacheProblem& problem);

/// Checks the results of a call. `out` shares memory with no other array, nor `lse` with a cache.
/// `q` is the caller's array.
ForwardArrays describe_results(const AttentionResults& results, const TensorView& q,
                               const CacheProblem& problem);

/// Checks the values in the array of a described scale.
void check_scales(std::string_view name, const CacheScale& scale);

/// Throws if a slot is `count` or more, or is named twice. Negative ones name none.
void check_slots(std::span<const std::int64_t> slots, std::int64_t count);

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
