// Spreads a packed trial's keys and values over a cache, so that its reference serves for both.
#pragma once

#include "attnkit/cache.h"
#include "cpu_trial.h"

namespace attnkit::testing {

struct Request {
  int queries, cached;
};

struct CacheLayout {
  int page_size = 0;  ///< 0 for a contiguous cache
  bool fp8 = false;
  bool appends = true;  ///< one token for each query
};

/// Slots that no query sees hold NaN, and table entries without a slot in use are out of range.
class CacheTrial {
 public:
  /// Of `sizes`, only the heads, dimensions, dtype and layout count.
  CacheTrial(const Sizes& sizes, const std::vector<Request>& requests, CacheLayout layout = {});

  /// Makes the cache as it is before the call, for the mask that `dense` has at this moment.
  void fill_cache();
  /// Calls attention_with_cache with the options of `dense`.
  Outcome run();
  /// Compares the results with the reference, and the whole cache with what it should hold.
  void check();

  Trial dense;
  bool batch_invariant = false;
  Array k_cache, v_cache, table;

 private:
  void fill_cache(bool with_new_tokens);
  [[nodiscard]] bool is_seen(int sequence, int key) const;

  std::vector<Request> requests_;
  CacheLayout layout_;
  Array lengths_, head_scales_, new_k_, new_v_;
  CacheScale k_scale_, v_scale_;
};

}  // namespace attnkit::testing
