// What both passes over short sequences are built from. A block takes one head of one sequence, in
// slabs of 16 rows, and a multiprocessor holds up to 16 such blocks. No product mixes sequences: in
// a shared tile, the NaN of one sequence would reach the others through their weights of 0.
#pragma once

#include "cuda/sm90/attention/unseen_keys.cuh"
#include "cuda/sm90/short/kernels.h"
#include "cuda/sm90/tile/roles.cuh"
#include "cuda/sm90/tile/tma.cuh"
#include "cuda/softmax/modifiers.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, int kDim>
using Slab = SharedTile<Element, kSlabRows, kDim>;

/// result += a · bᵀ
template <class Element, int kDim>
ATTNKIT_DEVICE void add_times_rows(Accumulator<kSlabRows>& result,
                                   const RegisterOperand<Element, kDim>& a,
                                   const Slab<Element, kDim>& b) {
#pragma unroll
  for (int depth = 0; depth < kDim; depth += 16) {
    const uint4 right = b.template load<false>(0, depth);
    mma<Element>(result.values, &a.pairs[depth / 4], &right.x);
    mma<Element>(result.values + 4, &a.pairs[depth / 4], &right.z);
  }
}

/// result += a · b
template <class Element, int kDim>
ATTNKIT_DEVICE void add_times(Accumulator<kDim>& result,
                              const RegisterOperand<Element, kSlabRows>& a,
                              const Slab<Element, kDim>& b) {
#pragma unroll
  for (int column = 0; column < kDim; column += 16) {
    const uint4 right = b.template load<true>(0, column);
    mma<Element>(result.values + column / 2, a.pairs, &right.x);
    mma<Element>(result.values + column / 2 + 4, a.pairs, &right.z);
  }
}

/// A warp's own loads, which it waits for before the block synchronises.
class WarpLoads {
 public:
  ATTNKIT_DEVICE explicit WarpLoads(Mbarrier& barrier) : barrier_(barrier) {
    if (elect_one()) barrier.init(1), fence_proxy_async();
    __syncwarp();
  }

  template <class Tile>
  ATTNKIT_DEVICE void start(const TmaRows& rows, Tile& slab, int first_row) {
    if (!elect_one()) return;
    barrier_.expect_tx(sizeof(Tile));
    rows.load_async(slab, first_row, barrier_);
  }

  ATTNKIT_DEVICE void wait() {
    barrier_.arrive();
    barrier_.wait(parity_);
    parity_ ^= 1;
  }

 private:
  Mbarrier& barrier_;
  std::uint32_t parity_ = 0;
};

/// The keys of some queries, as far as the band tells.
struct SlabKeys {
  Range any, all;  ///< seen by some of its rows, and by each

  template <Features kFeatures, int kRows = kSlabRows>
  ATTNKIT_DEVICE static SlabKeys of(const Workload& workload, const Sequence& sequence,
                                    int first_row) {
    const Band& band = workload.mask.program.band;
    const Range of_first = band.keys_of(sequence, first_row);
    const Range of_last = band.keys_of(sequence, min(first_row + kRows, sequence.q_len) - 1);
    return {{of_first.begin, of_last.end},
            workload.planned<kFeatures>() ? Range{} : Range{of_last.begin, of_first.end}};
  }

  ATTNKIT_DEVICE bool meets(int first_key) const {
    return first_key < any.end && any.begin < first_key + kSlabRows;
  }

  ATTNKIT_DEVICE bool hides_some(int first_key, int keys) const {
    return first_key < all.begin || all.end < first_key + keys;
  }
};

/// Calls `use` with the features that a short kernel is compiled for.
void with_short_variant(const Workload& workload, auto use) {
  with_constant<Features::kPlain, Features::kMasked, Features::kGeneral>(
      workload.modifiers.features, use);
}

/// So many blocks of the most warps share a multiprocessor's registers.
constexpr int short_blocks(int dim) { return dim <= 64 ? 2 : 1; }

}  // namespace attnkit::gpu::sm90
