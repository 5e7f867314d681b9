// Dispatch in a build that leaves the Hopper kernels out.
#include <gtest/gtest.h>

#include "core/describe.h"
#include "cuda/dispatch.h"

namespace attnkit::gpu {
namespace {

TEST(WithoutHopperKernels, HopperTakesTheOthersAndExplainSaysWhy) {
  alignas(16) static char memory[16];
  const auto q = TensorView::contiguous(memory, DType::kBFloat16, {2, 200, 4, 128});
  const AttentionProblem problem = describe(AttentionInputs{q, q, q}, {});
  const Dispatch dispatch = Dispatch::of<Forward>({problem}, {9, 0});
  EXPECT_EQ(dispatch.choose().name, "sm80");
  EXPECT_TRUE(dispatch.explain().ends_with(
      "not sm90, because this build lacks it: add 90a to CMAKE_CUDA_ARCHITECTURES"));
}

}  // namespace
}  // namespace attnkit::gpu
