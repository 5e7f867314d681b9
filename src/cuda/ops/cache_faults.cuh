// Finds what is wrong with one sequence of a call on a cache, from values that only the device has.
#pragma once

#include "core/cache/writes.h"
#include "cuda/decode/decode.h"
#include "cuda/ops/claims.cuh"

namespace attnkit::gpu {

/// The whole block asks each question, and gets one answer.
class CacheFaults {
 public:
  static constexpr int kThreads = 512;

  /// If `claims` exist, an earlier kernel makes them, with `claim_pages` for every sequence.
  ATTNKIT_DEVICE CacheFaults(const DecodeParams& params, const Claims& claims, int sequence)
      : params_(params), claims_(claims), entry_(entry_of(sequence)) {}

  ATTNKIT_DEVICE const CacheIndex::Entry& entry() const { return entry_; }

  /// This thread is number `rank` of the sequence's `threads`.
  ATTNKIT_DEVICE void claim_pages(int rank, int threads) const {
    const Range ordinals = in_reach(entry_), written = written_ordinals();
    for (int ordinal = ordinals.begin + rank; ordinal < ordinals.end; ordinal += threads) {
      const int page = own_page(ordinal);
      if (page < 0) continue;
      if (written.contains(ordinal)) {
        claims_.claim(page, id_of(ordinal), first_token_in(ordinal));
      } else {
        claims_.claim(page, id_of(ordinal));
      }
    }
  }

  ATTNKIT_DEVICE bool lacks_a_page_or_scale() const {
    const bool has_scales =
        params_.k_scale.per_head.data != nullptr || params_.v_scale.per_head.data != nullptr;
    if (!is_paged() && !has_scales) return false;
    return __syncthreads_or((is_paged() && finds_missing_page()) ||
                            (has_scales && finds_bad_scale()));
  }

  /// Whether it appends to a slot that the call uses for another key. It lacks no page.
  ATTNKIT_DEVICE bool overwrites_a_key() const {
    if (!is_paged()) return false;
    const Range written = written_ordinals();
    if (claims_.exist()) {
      bool contested = false, overwrites_rival = false;
      for (int ordinal = written.begin + threadIdx.x; ordinal < written.end; ordinal += kThreads) {
        if (PageUse rival; find_rival(ordinal, rival)) {
          contested = true;
          overwrites_rival = overwrites_rival || overwrites(ordinal, rival);
        }
      }
      if (!__syncthreads_or(contested)) return false;
      if (__syncthreads_or(overwrites_rival)) return true;
    }
    // A page may have users in other slots, and the claims name only one.
    for (int ordinal = written.begin; ordinal < written.end; ++ordinal) {
      if (PageUse rival; claims_.exist() && !find_rival(ordinal, rival)) continue;
      if (__syncthreads_or(finds_overwritten_key(ordinal))) return true;
    }
    return false;
  }

 private:
  ATTNKIT_DEVICE const CacheIndex& cache() const { return params_.schedule.cache; }
  ATTNKIT_DEVICE bool is_paged() const { return cache().table.data != nullptr; }

  ATTNKIT_DEVICE Sight sight() const {
    return {params_.mask, params_.schedule.group * params_.schedule.kv_heads};
  }

  ATTNKIT_DEVICE CacheIndex::Entry entry_of(int sequence) const {
    return cache().entry(params_.schedule.queries[sequence]);
  }

  ATTNKIT_DEVICE int own_page(int ordinal) const {
    return cache().page(entry_.sequence.index, ordinal);
  }

  ATTNKIT_DEVICE Range in_reach(const CacheIndex::Entry& entry) const {
    return ordinals_of(keys_in_reach(params_.schedule.band, entry), cache().page_size);
  }

  ATTNKIT_DEVICE Range written_ordinals() const {
    return ordinals_of(new_keys(entry_), cache().page_size);
  }

  ATTNKIT_DEVICE Claims::Id id_of(int ordinal) const {
    return static_cast<Claims::Id>(entry_.sequence.index) << 32 | ordinal;
  }

  /// Among all new tokens of the call.
  ATTNKIT_DEVICE std::int64_t first_token_in(int ordinal) const {
    const Sequence& sequence = entry_.sequence;
    return std::int64_t{sequence.index} * max(cache().appended, 0) + sequence.q_begin +
           max(ordinal * cache().page_size - entry_.old_length, 0);
  }

  /// Another entry of the table that is in reach and names the same page, if there is one.
  ATTNKIT_DEVICE bool find_rival(int ordinal, PageUse& rival) const {
    const int page = own_page(ordinal);
    const Claims::Id id = claims_.rival(page, id_of(ordinal), first_token_in(ordinal));
    const auto sequence = static_cast<int>(id >> 32);
    if (id == id_of(ordinal) || !Range{0, params_.schedule.queries.count}.contains(sequence)) {
      return false;
    }
    rival = {entry_of(sequence), static_cast<int>(id)};
    return in_reach(rival.entry).contains(rival.ordinal) &&
           cache().page(sequence, rival.ordinal) == page;
  }

  ATTNKIT_DEVICE bool overwrites(int ordinal, const PageUse& other) const {
    return PageUse{entry_, ordinal}.overwrites(other, cache().page_size, sight());
  }

  // Each of these looks at the thread's own share.

  ATTNKIT_DEVICE bool finds_bad_scale() const {
    for (int head = threadIdx.x; head < params_.schedule.kv_heads; head += kThreads) {
      if (isnan(params_.k_scale[head]) || isnan(params_.v_scale[head])) return true;
    }
    return false;
  }

  ATTNKIT_DEVICE bool finds_missing_page() const {
    const int index = entry_.sequence.index, page_size = cache().page_size;
    return any_of(
        index, in_reach(entry_), threadIdx.x, kThreads,
        [&](std::int64_t id) { return id < 0 || id >= cache().pages; },
        [&](int ordinal) {
          return PageUse{entry_, ordinal}.uses({0, page_size}, page_size, sight());
        });
  }

  /// Searches the whole table. As many threads as there can be share a row.
  ATTNKIT_DEVICE bool finds_overwritten_key(int written) const {
    const int count = params_.schedule.queries.count, page = own_page(written);
    const int shift = max(__clz(count - 1) - __clz(kThreads - 1), 0), sharers = 1 << shift;
    for (int index = threadIdx.x >> shift; index < count; index += kThreads >> shift) {
      const CacheIndex::Entry other = entry_of(index);
      if (any_of(
              index, in_reach(other), threadIdx.x & (sharers - 1), sharers,
              [&](std::int64_t id) { return id == page; },
              [&](int ordinal) {
                return overwrites(written, {other, ordinal});
              })) {
        return true;
      }
    }
    return false;
  }

  /// Whether any entry of a row has a `suspect` id and is then `guilty`, which is slow to say. The
  /// ids are read in batches, as the time goes into waiting for them.
  template <class Suspect, class Guilty>
  ATTNKIT_DEVICE bool any_of(int sequence, Range ordinals, int rank, int threads, Suspect suspect,
                             Guilty guilty) const {
    constexpr int kBatch = 8;
    for (int first = ordinals.begin + rank; first < ordinals.end; first += kBatch * threads) {
      std::int64_t ids[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        ids[i] = cache().id(sequence, min(first + i * threads, ordinals.end - 1));
      }
      unsigned suspects = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * threads < ordinals.end && suspect(ids[i])) suspects |= 1U << i;
      }
      for (; suspects != 0; suspects &= suspects - 1) {
        if (guilty(first + (__ffs(suspects) - 1) * threads)) return true;
      }
    }
    return false;
  }

  const DecodeParams& params_;
  const Claims& claims_;
  CacheIndex::Entry entry_;
};

}  // namespace attnkit::gpu
