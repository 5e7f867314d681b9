// Finds out whether a place, such as a page or a slot, is wanted twice, in time that does not
// depend on the number of places. One kernel makes the claims and a later one asks about them.
#pragma once

#include <cstdint>

#include "cuda/ptx/warp.cuh"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu {

/// Its memory is never cleared. An asker is a claimant that will ask for its rival.
class Claims {
 public:
  using Id = unsigned long long;

  static Claims of(std::int64_t places, std::int64_t askers, Queue& queue) {
    Claims claims;
    claims.latest_ = queue.scratch<Id>(places + askers);
    claims.displaced_ = claims.latest_ + places;
    return claims;
  }

  [[nodiscard]] __host__ ATTNKIT_DEVICE bool exist() const { return latest_ != nullptr; }

  ATTNKIT_DEVICE void claim(std::int64_t place, Id own) const { atomicExch(latest_ + place, own); }

  ATTNKIT_DEVICE void claim(std::int64_t place, Id own, std::int64_t asker) const {
    displaced_[asker] = atomicExch(latest_ + place, own);
  }

  /// Another claimant of the place. If it has none, the result is any value, so the caller must
  /// see whether that is one.
  ATTNKIT_DEVICE Id rival(std::int64_t place, Id own, std::int64_t asker) const {
    const Id latest = latest_[place], displaced = displaced_[asker];
    return latest != own ? latest : displaced;
  }

 private:
  Id* latest_ = nullptr;     // for each place
  Id* displaced_ = nullptr;  // for each asker
};

}  // namespace attnkit::gpu
