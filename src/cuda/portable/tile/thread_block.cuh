// What a whole block does together.
#pragma once

#include "cuda/portable/tuning.h"
#include "cuda/ptx/instructions.cuh"

namespace attnkit::gpu::portable {

struct Absent {};

/// A member of shared memory that only some variants have.
template <bool kPresent, class Member>
using Maybe = std::conditional_t<kPresent, Member, Absent>;

template <class Shared>
ATTNKIT_DEVICE Shared& shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

template <class Shared>
constexpr int shared_bytes() {
  static_assert(sizeof(Shared) <= kMostSharedBytes);
  return sizeof(Shared);
}

/// Returns once all that the block has copied or written is there for every warp, but for each
/// thread's latest `kPending` groups of copies. A thread may `settle` its own copies before that.
template <int kPending = 0, class Settle>
ATTNKIT_DEVICE void await_tiles(Settle settle) {
  cp_async_commit();
  cp_async_wait<kPending>();
  settle();
  __syncthreads();
}

ATTNKIT_DEVICE void await_tiles() {
  await_tiles([] {});
}

/// What `make()` gives the block's first thread.
template <class Make>
ATTNKIT_DEVICE int for_whole_block(Make make) {
  __shared__ int made;
  __syncthreads();
  if (threadIdx.x == 0) made = make();
  __syncthreads();
  return made;
}

}  // namespace attnkit::gpu::portable
