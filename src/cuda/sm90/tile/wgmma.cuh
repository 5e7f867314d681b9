// Asynchronous matrix products. A warpgroup's 128 threads issue one together and hold 64 rows of
// its result; products finish in the order in which they were issued.
#pragma once

#include "cuda/sm90/tile/shared_tile.cuh"

namespace attnkit::gpu::sm90 {

inline constexpr int kWarpsPerGroup = 4;
inline constexpr int kThreadsPerGroup = kWarpsPerGroup * kWarpSize;
inline constexpr int kRowsPerGroup = kWarpsPerGroup * kRowsPerWarp;
inline constexpr int kDepthPerInstruction = 16;

template <class Element, int kWidth>
struct WgmmaInstruction;

#include "wgmma_instructions.inc"

/// Stops the compiler from moving reads or writes of these registers across this point.
template <int kColumns>
ATTNKIT_DEVICE void pin(Accumulator<kColumns>& tile) {
  tile.for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

template <class Element, int kColumns>
ATTNKIT_DEVICE void pin(RegisterOperand<Element, kColumns>& tile) {
#pragma unroll
  for (std::uint32_t& pair : tile.pairs) asm volatile("" : "+r"(pair)::"memory");
}

template <int kDepth, class Instruction>
ATTNKIT_DEVICE void issue_product(Instruction instruction) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += kDepthPerInstruction) instruction(depth);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Starts `result = a * b`.
template <class Element, int kWidth, int kDepth, bool kTransposeA, bool kTransposeB, class LayoutA,
          class LayoutB>
ATTNKIT_DEVICE void wgmma(Accumulator<kWidth>& result,
                          SharedOperand<Element, kRowsPerGroup, kDepth, kTransposeA, LayoutA> a,
                          SharedOperand<Element, kWidth, kDepth, kTransposeB, LayoutB> b) {
  using Wgmma = WgmmaInstruction<Element, kWidth>;
  issue_product<kDepth>([&](int depth) {
    if (depth == 0) {
      Wgmma::template assign<kTransposeA, kTransposeB>(result.values, a.descriptor(0),
                                                       b.descriptor(0));
    } else {
      Wgmma::template add<kTransposeA, kTransposeB>(result.values, a.descriptor(depth),
                                                    b.descriptor(depth));
    }
  });
}

template <class Element, int kWidth, int kDepth, bool kTransposeB, class Layout>
ATTNKIT_DEVICE void wgmma(Accumulator<kWidth>& result, RegisterOperand<Element, kDepth>& a,
                          SharedOperand<Element, kWidth, kDepth, kTransposeB, Layout> b) {
  using Wgmma = WgmmaInstruction<Element, kWidth>;
  pin(a);
  issue_product<kDepth>([&](int depth) {
    if (depth == 0) {
      Wgmma::template assign<kTransposeB>(result.values, a.pairs, b.descriptor(0));
    } else {
      Wgmma::template add<kTransposeB>(result.values, &a.pairs[depth / 4], b.descriptor(depth));
    }
  });
}

/// Starts `result += a * b`. `a` must not change until the product has finished.
template <class Element, int kWidth, int kDepth, bool kTransposeB, class Layout>
ATTNKIT_DEVICE void wgmma_add(Accumulator<kWidth>& result, RegisterOperand<Element, kDepth>& a,
                              SharedOperand<Element, kWidth, kDepth, kTransposeB, Layout> b) {
  pin(result);
  pin(a);
  issue_product<kDepth>([&](int depth) {
    WgmmaInstruction<Element, kWidth>::template add<kTransposeB>(result.values, &a.pairs[depth / 4],
                                                                 b.descriptor(depth));
  });
}

template <class Element, int kWidth, int kDepth, bool kTransposeA, bool kTransposeB, class LayoutA,
          class LayoutB>
ATTNKIT_DEVICE void wgmma_add(Accumulator<kWidth>& result,
                              SharedOperand<Element, kRowsPerGroup, kDepth, kTransposeA, LayoutA> a,
                              SharedOperand<Element, kWidth, kDepth, kTransposeB, LayoutB> b) {
  pin(result);
  issue_product<kDepth>([&](int depth) {
    WgmmaInstruction<Element, kWidth>::template add<kTransposeA, kTransposeB>(
        result.values, a.descriptor(depth), b.descriptor(depth));
  });
}

/// Waits until only the latest `kStillRunning` products are unfinished; `results` are then ready.
template <int kStillRunning, class... Results>
ATTNKIT_DEVICE void wgmma_wait(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
  (pin(results), ...);
}

}  // namespace attnkit::gpu::sm90
