// Under a sparse selection, neighbouring queries see different keys. So each query's keys are
// listed, and gathered into tiles for the heads that share the list.
#pragma once

#include <span>

#include "core/mask/selection.h"
#include "cpu/schedule.h"
#include "cpu/scratch.h"

namespace attnkit::cpu {

/// Empty if the problem has no selection or, with `may_take_tiles`, if masked tiles are faster.
Gathering gathering_of(const AttentionProblem& problem, bool may_take_tiles);

/// Only the constructor allocates.
class KeyLister {
 public:
  explicit KeyLister(const Gathering& gathering) : keys_(allocate<int>(gathering.most_keys)) {}

  /// The keys that the row sees in the cells of `strip`, ascending. They last until the next call.
  [[nodiscard]] std::span<const int> visible_keys(const MaskedRow& row, Strip strip = {});

 private:
  Buffer<int> keys_;
};

}  // namespace attnkit::cpu
