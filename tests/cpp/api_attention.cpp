// The public C++ API, as a program with no Python uses it.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "attnkit/attnkit.h"

namespace attnkit {
namespace {

constexpr DType kFloat = DType::kFloat32;

template <class Error, class Call>
std::string message_of(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

/// Three tokens of one head and one dimension, with equal scores.
class AttentionApi : public testing::Test {
 protected:
  using Tokens = std::array<float, 3>;

  static TensorView view(Tokens& tokens) {
    return TensorView::contiguous(tokens.data(), kFloat, {1, 3, 1, 1});
  }
  AttentionInputs inputs() { return {view(zeros_), view(zeros_), view(values_)}; }
  AttentionResults results() {
    return {view(out_), TensorView::contiguous(lse_.data(), kFloat, {1, 3, 1})};
  }

  static void expect_near(const Tokens& got, const Tokens& expected) {
    for (std::size_t at = 0; at < got.size(); ++at) EXPECT_NEAR(got[at], expected[at], 1e-5) << at;
  }

  Tokens zeros_{}, values_{3, 9, 6}, out_{-1, -1, -1}, lse_{};
};

TEST_F(AttentionApi, CausalRowsAverageTheValuesSoFar) {
  attention(inputs(), results(), {.causal = true});
  expect_near(out_, {3, 6, 6});
  expect_near(lse_, {0, std::log(2.F), std::log(3.F)});
}

TEST_F(AttentionApi, MaxLogitLeavesOutSinksAndHiddenKeys) {
  Tokens queries{1, -1, 2}, max_logit{};
  float sink = 100;
  AttentionResults wanted{view(out_)};
  wanted.max_logit = TensorView::contiguous(max_logit.data(), kFloat, {1, 3, 1});
  attention({view(queries), view(values_), view(values_)}, wanted,
            {.causal = true, .sinks = TensorView::contiguous(&sink, kFloat, {1})});
  expect_near(max_logit, {3, -3, 18});
}

TEST_F(AttentionApi, BackwardSharesEachRowsGradientAmongItsKeys) {
  const AttentionOptions options{.causal = true};
  attention(inputs(), results(), options);
  Tokens d_out{1, 2, 3}, dq{}, dk{}, dv{};
  attention_backward(inputs(), results(), {view(d_out)}, {view(dq), view(dk), view(dv)}, options);
  expect_near(dv, {3, 2, 1});
}

TEST_F(AttentionApi, RowsAverageTheValuesThatTheySelect) {
  std::array<std::int32_t, 9> indices{2, 0, 2, -1, 3, 1, 3, -1, 7};
  const Mask mask =
      Mask::selected(TensorView::contiguous(indices.data(), DType::kInt32, {1, 1, 3, 3}));
  attention(inputs(), results(), {.mask = mask});
  expect_near(out_, {4.5, 9, 0});
  attention(inputs(), results(), {.causal = true, .mask = mask | Mask::window(0, 0)});
  expect_near(out_, {3, 9, 6});
}

TEST_F(AttentionApi, DvAtTheStartOfDkIsAddedToIt) {
  Tokens queries{0.1F, -0.2F, 0.3F}, d_out{1, 2, 3}, dq{}, dk{}, dv{}, both{};
  const AttentionInputs shared{view(queries), view(values_), view(values_)};
  const AttentionOptions options{.causal = true, .scale = 0.5};
  attention(shared, results(), options);
  attention_backward(shared, results(), {view(d_out)}, {view(dq), view(dk), view(dv)}, options);
  attention_backward(shared, results(), {view(d_out)}, {view(dq), view(both), view(both)}, options);
  expect_near(both, {dk[0] + dv[0], dk[1] + dv[1], dk[2] + dv[2]});

  TensorView reversed = view(both);
  reversed.data = &both.back();
  reversed.strides[1] = -1;
  EXPECT_TRUE(message_of<ValueError>([&] {
                attention_backward(shared, results(), {view(d_out)},
                                   {view(dq), view(both), reversed}, options);
              }).starts_with("dv: expected memory of its own"));
}

TEST_F(AttentionApi, ReadsAndWritesThroughNegativeStrides) {
  const auto reversed = [](Tokens& tokens) {
    TensorView backwards = view(tokens);
    backwards.data = &tokens.back();
    backwards.strides[1] = -1;
    return backwards;
  };
  attention({view(zeros_), view(zeros_), reversed(values_)}, {reversed(out_)}, {.causal = true});
  expect_near(out_, {6, 7.5, 6});
}

TEST_F(AttentionApi, APlanKeepsTheMaskItWasMadeFrom) {
  std::array<std::int32_t, 3> ends{2, 0, 1};
  AttentionOptions options{
      .mask = Mask::row_ends(TensorView::contiguous(ends.data(), DType::kInt32, {3}))};
  alignas(64) std::array<std::byte, 1024> plan{};
  ASSERT_LE(mask_plan_bytes(inputs(), options), plan.size());
  EXPECT_THROW(plan_mask(inputs(), options, plan.data() + 8), ValueError);
  plan_mask(inputs(), options, plan.data());
  options.mask_plan = plan.data();
  ends = {};
  attention(inputs(), results(), options);
  expect_near(out_, {6, 0, 3});
}

TEST_F(AttentionApi, BandsNeedNoPlan) {
  EXPECT_EQ(mask_plan_bytes(inputs(), {.causal = true, .mask = Mask::window(1)}), 0);
}

TEST_F(AttentionApi, RefusesAnOutputThatOverlapsItselfAndWritesNothing) {
  AttentionResults overlapping = results();
  overlapping.out.strides[1] = 0;
  EXPECT_EQ(message_of<ValueError>([&] { attention(inputs(), overlapping); }),
            "out: expected an output that does not overlap itself, got shape [1, 3, 1, 1] with "
            "strides [3, 0, 1, 1]");
  expect_near(out_, {-1, -1, -1});
}

TEST_F(AttentionApi, RefusesAxesThatInterleave) {
  std::vector<float> memory(12);
  const TensorView wide = TensorView::contiguous(memory.data(), kFloat, {1, 3, 1, 2});
  TensorView out = TensorView::contiguous(memory.data() + 6, kFloat, {1, 3, 1, 2});
  out.strides[1] = 1;
  EXPECT_THROW(attention({wide, wide, wide}, {out}), ValueError);
}

TEST_F(AttentionApi, RefusesMalformedViews) {
  AttentionInputs spoilt = inputs();
  spoilt.k.data = nullptr;
  EXPECT_EQ(message_of<ValueError>([&] { attention(spoilt, results()); }),
            "k: expected an array with memory, got a null pointer");
  spoilt.k.data = reinterpret_cast<char*>(zeros_.data()) + 1;
  EXPECT_THROW(attention(spoilt, results()), ValueError);
  spoilt = inputs();
  spoilt.v.rank = 9;
  EXPECT_EQ(message_of<ValueError>([&] { attention(spoilt, results()); }),
            "v: expected at most 4 axes, got 9");
}

TEST_F(AttentionApi, RefusesMixedDevices) {
  AttentionInputs mixed = inputs();
  mixed.v.device = {Device::Kind::kCuda, 1};
  EXPECT_EQ(message_of<ValueError>([&] { attention(mixed, results()); }),
            "v: expected device cpu like q, got cuda:1");
}

TEST_F(AttentionApi, Fp64ArithmeticNeedsAnFp64Lse) {
  EXPECT_EQ(
      message_of<TypeError>([&] { attention(inputs(), results(), {.fp64_arithmetic = true}); }),
      "lse: expected dtype float64, got float32");
}

TEST_F(AttentionApi, BackwardRefusesMissingArrays) {
  Tokens dq{}, dk{}, dv{};
  InputGradients gradients{view(dq), view(dk), view(dv)};
  const auto refusal = [&](const AttentionResults& saved) {
    return message_of<ValueError>(
        [&] { attention_backward(inputs(), saved, {view(out_)}, gradients); });
  };
  EXPECT_EQ(refusal({view(out_)}), "lse: expected the array that attention wrote, got none");
  gradients.d_bias = view(out_);
  EXPECT_EQ(refusal(results()), "bias: expected an array to go with d_bias, got none");
}

TEST(MergeApi, WeighsEachPartByItsSumOfExponentials) {
  std::array<float, 3> outs{2, 10, 0}, lses{std::log(3.F), 0, 0};
  const auto partial = [&](int at) {
    return Partial{TensorView::contiguous(&outs[at], kFloat, {1}),
                   TensorView::contiguous(&lses[at], kFloat, {})};
  };
  merge(std::array{partial(0), partial(1)}, partial(2));
  EXPECT_NEAR(outs[2], 4, 1e-5);
  EXPECT_NEAR(lses[2], std::log(4.F), 1e-5);
  EXPECT_THROW(merge({}, partial(2)), ValueError);
}

}  // namespace
}  // namespace attnkit
