// Reads that tell L2 whether to keep their lines.
#pragma once

#include <cstdint>

#include "cuda/ptx/instructions.cuh"

namespace attnkit::gpu {

/// Whether L2 keeps what is read as long as anything else, or drops it first.
ATTNKIT_DEVICE std::uint64_t l2_policy(bool keep) {
  std::uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return keep ? normal : first;
}

/// Starts a copy of 16 bytes to shared memory. Unless it `copies`, they become zeros.
ATTNKIT_DEVICE void cp_async_with_policy(std::uint32_t to, const void* from, bool copies,
                                         std::uint64_t policy) {
  // Changes no address. Without it, ptxas 13 may move a part of `to` into a uniform register, and
  // together with a cache policy that encodes as an illegal instruction.
  constexpr std::uint32_t kPastSharedMemory = 0x7FFFFFF0;
  to = min(to, kPastSharedMemory);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               :
               : "r"(to), "l"(from), "r"(copies ? 16 : 0), "l"(policy)
               : "memory");
}

}  // namespace attnkit::gpu
