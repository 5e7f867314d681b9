#pragma once

#include "core/cache/problem.h"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu {

/// An entry of a block table on its way from memory. Nothing waits for it before `checked`.
class PageId {
 public:
  PageId() = default;

  ATTNKIT_DEVICE PageId(const CacheIndex& cache, int sequence, int ordinal) : low_(sequence) {
    if (cache.table.data == nullptr) return;
    const bool is_wide = cache.table.dtype == DType::kInt64;
    const std::int64_t at = sequence * cache.table_row_stride + ordinal * cache.table.stride;
    const auto* words = static_cast<const std::uint32_t*>(cache.table.data) + (at << is_wide);
    // Its neighbours come along into L2, as they are needed next.
    asm volatile("ld.global.nc.L2::256B.u32 %0, [%1];" : "=r"(low_) : "l"(words));
    if (is_wide) high_ = __ldg(words + 1);
  }

  /// -1 if it names no page.
  ATTNKIT_DEVICE int checked(const CacheIndex& cache) const {
    const bool exists = cache.table.data == nullptr || (high_ == 0 && low_ < cache.pages);
    return exists ? static_cast<int>(low_) : -1;
  }

 private:
  std::uint32_t low_ = 0, high_ = 0;
};

}  // namespace attnkit::gpu
