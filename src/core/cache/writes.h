// Which keys of a paged cache a call uses, and when an append would destroy one of them.
#pragma once

#include "core/cache/problem.h"
#include "core/mask/selection.h"

namespace attnkit {

ATTNKIT_HOST_DEVICE Range new_keys(const CacheIndex::Entry& entry) {
  return {entry.old_length, entry.sequence.k_len};
}

/// Holds the new keys and those that the band shows. A mask may hide some of the latter.
ATTNKIT_HOST_DEVICE Range keys_in_reach(const Band& band, const CacheIndex::Entry& entry) {
  const Range seen = band.keys_of(entry.sequence);
  return {seen.size() > 0 ? min_of(seen.begin, entry.old_length) : entry.old_length,
          entry.sequence.k_len};
}

/// Where the pages of some keys stand in their sequence's row of the block table.
ATTNKIT_HOST_DEVICE Range ordinals_of(Range keys, int page_size) {
  if (keys.size() == 0) return {};
  return {keys.begin / page_size, ceil_div(keys.end, page_size)};
}

/// What the first `heads` heads of the queries see.
struct Sight {
  const MaskProgram& mask;
  int heads;

  /// Slow, as it may ask every row.
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool reaches(const Sequence& sequence, Range keys) const {
    for (int word = keys.begin / kKeysPerWord; word * kKeysPerWord < keys.end; ++word) {
      const std::uint32_t wanted = bits_of(keys, word * kKeysPerWord);
      for (int head = 0; head < heads; ++head) {
        for (int row = 0; row < sequence.q_len; ++row) {
          if ((MaskedRow{mask, sequence, head, row}.bits(word) & wanted) != 0) return true;
        }
      }
    }
    return false;
  }
};

/// One entry of the block table.
struct PageUse {
  CacheIndex::Entry entry;
  int ordinal = 0;

  /// Whether the sequence appends to, or sees, any of these slots of the page.
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool uses(Range slots, int page_size, Sight sight) const {
    const int first = ordinal * page_size;
    const Range keys{first + slots.begin, min_of(first + slots.end, entry.sequence.k_len)};
    return keys.size() > 0 && (keys.end > entry.old_length || sight.reaches(entry.sequence, keys));
  }

  /// Whether the sequence appends to a slot that `other`, which names the same page, uses.
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool overwrites(const PageUse& other, int page_size,
                                                    Sight sight) const {
    const bool is_itself =
        other.entry.sequence.index == entry.sequence.index && other.ordinal == ordinal;
    const int first = ordinal * page_size;
    const Range written{max_of(entry.old_length - first, 0),
                        min_of(entry.sequence.k_len - first, page_size)};
    return !is_itself && other.uses(written, page_size, sight);
  }
};

}  // namespace attnkit
