// The main loop of every forward kernel. A block keeps 64 queries while keys and values pass by.
#pragma once

#include "cuda/portable/general/stream.cuh"
#include "cuda/softmax/epilogue.cuh"

namespace attnkit::gpu::general {

/// Returns the columns in `slab` of the output, not yet normalised. `weigh(scores, step)` turns
/// products into weights and returns the factor by which earlier weights shrink.
template <class Element, int kProducts = 1, class Route, class Weigh>
ATTNKIT_DEVICE auto attend(const Operands& operands, Route& route, Range slab, Weigh weigh) {
  ChunkStream<Element, Route> stream(operands, route, slab);
  Accumulator<kForwardSlab<Element>> out{};
  for (auto step = route.start(); step.exists(); step = route.after(step)) {
    Scores scores{};
#pragma unroll 1
    // S = Q Kᵀ
    for (int product = 0; product < kProducts; ++product) stream.add_product(scores, product);
    const PerRow rescale = weigh(scores, step);
    stream.accumulate(out, scores, rescale);  // O = rescale O + P V
  }
  return out;
}

}  // namespace attnkit::gpu::general
