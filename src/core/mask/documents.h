// Finds the tokens that share an id, in time linear in the tokens. Ids may be any integers in any
// order, so the ends of their runs meet in a hash table.
#pragma once

#include <cstdint>

#include "core/mask/coverage.h"
#include "core/sequences.h"

namespace attnkit {

/// What a key token knows of its document. Tokens count along the array, over packed sequences too.
struct alignas(16) Document {
  Range tokens;           ///< from its first token, which also names it, to its last
  int run_end = 0;        ///< it has every token from this one up to here, and perhaps more
  bool has_gaps = false;  ///< other documents lie among its tokens
};

/// For the ids of one sequence. All tokens `clear`, then all `enter`, then all `look_up`. On the
/// host, one thread must do all the entering.
class DocumentFinder {
 public:
  struct Slot {
    int first = kMaxLength, end = 0, runs = 0;
  };

  static constexpr int kSlotsPerToken = 2;

  /// `ids` and `slots` start at token 0 of the array, of which the sequence has `tokens`.
  ATTNKIT_HOST_DEVICE DocumentFinder(TokenOffsets ids, Slot* slots, Range tokens)
      : ids_(ids), slots_(slots + std::int64_t{tokens.begin} * kSlotsPerToken), tokens_(tokens) {}

  ATTNKIT_HOST_DEVICE static void clear(Slot* slots, std::int64_t token) {
    for (int at = 0; at < kSlotsPerToken; ++at) slots[token * kSlotsPerToken + at] = {};
  }

  ATTNKIT_HOST_DEVICE void enter(int token) const {
    const std::int64_t id = ids_[token];
    const bool opens = token == tokens_.begin || ids_[token - 1] != id;
    const bool closes = token + 1 == tokens_.end || ids_[token + 1] != id;
    if (!opens && !closes) return;
    Slot& slot = find(id, [&](Slot& tried) { return claim(tried.first, token); });
#ifdef __CUDA_ARCH__
    if (opens) atomicMin(&slot.first, token), atomicAdd(&slot.runs, 1);
    if (closes) atomicMax(&slot.end, token + 1);
#else
    if (opens) slot.first = min_of(slot.first, token), ++slot.runs;
    if (closes) slot.end = max_of(slot.end, token + 1);
#endif
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Document look_up(int token) const {
    const std::int64_t id = ids_[token];
    const Slot slot = find(id, [](const Slot& tried) { return tried.first; });
    if (slot.runs == 1) return {{slot.first, slot.end}, slot.end};
    const int farthest = min_of(token + kKeysPerCell, tokens_.end);
    int run_end = token + 1;
    while (run_end < farthest && ids_[run_end] == id) ++run_end;
    return {{slot.first, slot.end}, run_end, true};
  }

 private:
  /// Gives a free slot to `token`. Returns the token that had it before, or kMaxLength.
  ATTNKIT_HOST_DEVICE static int claim(int& holder, int token) {
#ifdef __CUDA_ARCH__
    return atomicCAS(&holder, kMaxLength, token);
#else
    const int before = holder;
    if (before == kMaxLength) holder = token;
    return before;
#endif
  }

  /// Linear probing. It is bounded, since malformed cu_seqlens make sequences share their slots.
  template <class HolderOf>
  ATTNKIT_HOST_DEVICE Slot& find(std::int64_t id, HolderOf holder_of) const {
    const int count = tokens_.size() * kSlotsPerToken;
    const std::uint64_t hash = fibonacci_hash(id ^ id >> 32);
    auto at = static_cast<int>(hash * count >> 32);
    for (int left = count; left > 1; --left, at = at + 1 == count ? 0 : at + 1) {
      const int holder = holder_of(slots_[at]);
      if (holder == kMaxLength || ids_[holder] == id) break;
    }
    return slots_[at];
  }

  TokenOffsets ids_;
  Slot* slots_;
  Range tokens_;
};

}  // namespace attnkit
