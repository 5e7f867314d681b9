// Which parts of a mask reach the kernels as a band, and so need no plan.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>

#include "core/describe.h"

namespace attnkit {
namespace {

using Kind = Mask::Node::Kind;

/// Two queries and five keys.
class MaskFolding : public testing::Test {
 protected:
  AttentionProblem described(const Mask& mask, bool packed = false) {
    const auto array = [&](int tokens) {
      const TensorView view =
          TensorView::contiguous(zeros_.data(), DType::kFloat32, {tokens, 1, 1});
      return with_rank(view, packed ? 3 : 4);
    };
    AttentionOptions options{.mask = mask};
    if (packed) options.cu_seqlens_q = indices();
    return describe({array(2), array(5), array(5)}, options);
  }

  TensorView indices() { return TensorView::contiguous(indices_.data(), DType::kInt32, {2}); }

 private:
  std::array<float, 5> zeros_{};
  std::array<std::int32_t, 2> indices_{0, 2};
};

TEST_F(MaskFolding, WindowsAnywhereAmongTheConjunctsNarrowTheBand) {
  const Mask ends = Mask::row_ends(indices());
  const AttentionProblem problem =
      described((Mask::window(9, 4) & ends) & (ends & (Mask::causal() & Mask::window(3, 1))));
  EXPECT_EQ(problem.band.low, -3);
  EXPECT_EQ(problem.band.high, 0);
  ASSERT_EQ(problem.mask.size(), 3);
  EXPECT_EQ(problem.mask.back().kind, Kind::kBoth);
}

TEST_F(MaskFolding, AWindowInsideAUnionStays) {
  const AttentionProblem problem = described(Mask::window(1) | Mask::row_ends(indices()));
  EXPECT_TRUE(problem.band.hides_nothing());
  EXPECT_EQ(problem.mask.size(), 3);
}

TEST_F(MaskFolding, TopLeftFoldsUnlessPacked) {
  const Mask mask = Mask::causal(Alignment::kTopLeft);
  EXPECT_EQ(described(mask).band.high, -3);
  EXPECT_EQ(described(mask).band.low, -kMaxLength);
  EXPECT_TRUE(described(mask).mask.empty());
  EXPECT_EQ(described(mask, true).mask.size(), 1);
}

TEST_F(MaskFolding, TopLeftStaysWithACache) {
  const AttentionProblem plain = described({});
  TensorView lengths = indices();
  lengths.shape[0] = 1;
  const CacheProblem problem =
      describe({plain.q}, {plain.k, plain.v, lengths},
               {.causal = false, .mask = Mask::causal(Alignment::kTopLeft)});
  EXPECT_TRUE(problem.attention.band.hides_nothing());
  EXPECT_EQ(problem.attention.mask.size(), 1);
}

TEST_F(MaskFolding, HugeBoundsHideNothing) {
  constexpr auto kHuge = std::numeric_limits<std::int64_t>::max();
  EXPECT_TRUE(described(Mask::window(kHuge, kHuge)).band.hides_nothing());
}

TEST_F(MaskFolding, TheDefaultMaskHidesNothing) {
  EXPECT_EQ(described(Mask() & Mask::causal()).band.high, 0);
  EXPECT_TRUE((Mask() | Mask::causal()).nodes().empty());
}

}  // namespace
}  // namespace attnkit
