// The instructions of compute capability 8.0 that warp-level kernels are built from.
#pragma once

#include "cuda/ptx/fragment.cuh"

namespace attnkit::gpu {

/// `threadIdx.x`, read afresh. What depends on it cannot be hoisted out of the main loop, where it
/// would take registers.
ATTNKIT_DEVICE unsigned unhoisted_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

/// The same for any value.
ATTNKIT_DEVICE int unhoisted(int value) {
  asm volatile("mov.u32 %0, %0;" : "+r"(value));
  return value;
}

/// Hides how an address was made, so that the compiler keeps it and adds constants to it for free.
ATTNKIT_DEVICE std::uint32_t opaque(std::uint32_t address) {
  asm("" : "+r"(address));
  return address;
}

template <class T>
ATTNKIT_DEVICE T* opaque(T* address) {
  asm("" : "+l"(address));
  return address;
}

ATTNKIT_DEVICE int load_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

ATTNKIT_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Starts a copy of `kBytes`, 4 or 16, to shared memory. All but the first `bytes` become zeros.
/// Threads that copy the same bytes share a request to L2 only if they go `kThroughL1`.
template <int kBytes, bool kThroughL1 = kBytes != 16>
ATTNKIT_DEVICE void cp_async(void* to, const void* from, int bytes) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(to));
  if constexpr (!kThroughL1) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(address), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 :
                 : "r"(address), "l"(from), "r"(bytes), "n"(kBytes)
                 : "memory");
  }
}

/// The same for all of 16 bytes or none, which takes fewer instructions.
ATTNKIT_DEVICE void cp_async_or_zfill(uint4* to, const void* from, bool copies) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(to));
  asm volatile(
      "{ .reg .pred clears; setp.eq.u32 clears, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, clears; }"
      :
      : "r"(address), "l"(from), "r"(static_cast<int>(copies))
      : "memory");
}

ATTNKIT_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups of copies but the latest `kPending`.
template <int kPending>
ATTNKIT_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Loads four blocks of 8 rows by 16 bytes. Lanes 8n to 8n + 7 name the rows of block n.
template <bool kTransposed = false>
ATTNKIT_DEVICE void ldmatrix(std::uint32_t (&blocks)[4], const uint4& row) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(&row));
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(address)
                 : "memory");
  }
}

/// Transposes the 8 x 8 elements of 16 bits of which each lane holds a pair.
ATTNKIT_DEVICE std::uint32_t transpose_pairs(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Adds the product of `a`, 16 rows by 32 bytes, and `b`, 32 bytes by 8 columns, to the four floats
/// at `sums`. Of a float, the tensor cores read the 19 bits of TF32.
template <class Element>
ATTNKIT_DEVICE void mma(float* sums, const std::uint32_t* a, const std::uint32_t* b) {
#define ATTNKIT_MMA(shape, type)                                                      \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<Element, float>) {
    ATTNKIT_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<Element, __half>) {
    ATTNKIT_MMA("m16n8k16", "f16");
  } else {
    ATTNKIT_MMA("m16n8k16", "bf16");
  }
#undef ATTNKIT_MMA
}

}  // namespace attnkit::gpu
