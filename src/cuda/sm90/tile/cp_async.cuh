// Asynchronous copies of 16 bytes for each thread, for rows that TMA cannot describe.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu::sm90 {

/// Whether L2 keeps what is read as long as anything else, or drops it first.
ATTNKIT_DEVICE std::uint64_t l2_policy(bool keep) {
  std::uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return keep ? normal : first;
}

/// Starts a copy of 16 bytes to shared memory. A null `row` gives zeros.
template <class Stored>
ATTNKIT_DEVICE void cp_async_with_policy(std::uint32_t to, const Stored* row, int column,
                                         std::uint64_t policy) {
  // Changes no address. Without it, ptxas 13 may move a part of `to` into a uniform register, and
  // together with a cache policy that encodes as an illegal instruction.
  constexpr std::uint32_t kPastSharedMemory = 0x7FFFFFF0;
  to = min(to, kPastSharedMemory);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               :
               : "r"(to), "l"(row + column), "r"(row != nullptr ? 16 : 0), "l"(policy)
               : "memory");
}

ATTNKIT_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace attnkit::gpu::sm90
