#include <gtest/gtest.h>

#include <cstdlib>

#include "cpu_trial.h"

namespace attnkit::testing {
namespace {

constexpr DType kDTypes[] = {DType::kFloat64, DType::kFloat32, DType::kBFloat16, DType::kFloat16};

TEST(CpuAttention, EveryDTypeAndLayout) {
  for (const DType dtype : kDTypes) {
    for (const Layout layout : {Layout::kRowMajor, Layout::kScattered}) {
      Trial trial(
          {.batch = 2, .heads = 4, .dim = 40, .v_dim = 19, .dtype = dtype, .layout = layout});
      trial.options.causal = layout == Layout::kScattered;
      trial.check();
    }
  }
}

TEST(CpuAttention, HeadDimensionsAroundVectorsAndTiles) {
  for (const int dim : {1, 3, 16, 47, 64, 65, 120, 576}) {
    SCOPED_TRACE(dim);
    Trial({.q_len = 35, .k_len = 67, .dim = dim, .v_dim = 577 - dim}).check();
  }
}

TEST(CpuAttention, LengthsAroundVectorsAndTiles) {
  for (const int q_len : {0, 1, 5, 17, 49, 64, 129}) {
    for (const int k_len : {0, 1, 2, 63, 64, 135}) {
      SCOPED_TRACE(std::to_string(q_len) + " x " + std::to_string(k_len));
      Trial trial({.q_len = q_len, .k_len = k_len, .heads = 1, .kv_heads = 1});
      trial.check();
      trial.options.causal = true;
      trial.check();
    }
  }
  Trial({.batch = 0}).check();
}

TEST(CpuAttention, GroupsThatStraddlePanels) {
  for (const int group : {7, 100}) {
    Trial trial({.q_len = 21, .k_len = 70, .heads = 2 * group});
    trial.options.causal = true;
    trial.check();
  }
}

TEST(CpuAttention, SequencesLongerThanABlockAndACoverageWord) {
  Trial trial({.q_len = 1100, .k_len = 2200, .heads = 1, .kv_heads = 1, .dim = 4, .v_dim = 4});
  trial.options.causal = true;
  trial.check();
}

TEST(CpuAttention, ZeroAndNegativeScales) {
  for (const double scale : {0.0, -0.3}) {
    Trial trial({});
    trial.options.causal = true;
    trial.options.scale = scale;
    trial.check();
  }
}

TEST(CpuAttention, OneKeyWithAHugeScoreGivesItsValue) {
  for (const double key : {133120.0, -133120.0}) {
    Trial trial({.q_len = 1, .k_len = 1, .dim = 128, .v_dim = 128});
    trial.q.fill([](std::int64_t) { return 133120; });
    trial.k.fill([&](std::int64_t) { return key; });
    trial.d_lse.fill([](std::int64_t) { return 0; });
    on_each_instruction_set([&] {
      Outcome outcome = trial.run();
      EXPECT_EQ(outcome["out"], trial.v.values());
      EXPECT_EQ(outcome["dv"], trial.d_out.values());
      EXPECT_EQ(outcome["dq"], std::vector<double>(outcome["dq"].size()));
    });
  }
}

TEST(CpuAttention, NanInAQueryStaysInItsRow) {
  Trial trial({});
  trial.q.set(1000, NAN);
  trial.check();
}

TEST(CpuAttention, RowsThatSeeNothingMayHoldNan) {
  Trial trial({.q_len = 5, .k_len = 2});
  trial.options.causal = true;
  for (Array* array : {&trial.q, &trial.d_out, &trial.d_lse}) array->set(0, NAN);
  trial.check();
}

TEST(CpuAttention, Fp64ArithmeticOnFp32ArraysRoundsOnce) {
  Trial trial({});
  trial.options.fp64_arithmetic = true;
  trial.d_lse = Array({1, trial.sizes.q_len, trial.sizes.heads}, DType::kFloat64);
  trial.d_lse.randomise(trial.random);
  Outcome outcome = trial.run(), expected = trial.reference();
  EXPECT_LE(error_of(outcome["lse"], expected["lse"]), tolerance_of(DType::kFloat64));
  for (double& value : expected["out"]) value = static_cast<float>(value);
  EXPECT_EQ(outcome["out"], expected["out"]);
}

TEST(CpuAttention, PackedSequencesWithEmptyOnesAndUnusedTokens) {
  Trial trial({.q_len = 230, .k_len = 300, .heads = 4, .packed = true});
  trial.pack({3, 3, 73, 80, 220}, {2, 10, 150, 150, 290});
  trial.check();
  trial.options.causal = true;
  trial.add_bias({4, 1, 140, 140});
  trial.add_alibi();
  trial.add_sinks();
  trial.options.dropout_p = 0.2;
  trial.check();
}

TEST(CpuAttention, AllModifiersTogether) {
  for (const DType dtype : kDTypes) {
    Trial trial({.batch = 2, .heads = 6, .dtype = dtype, .layout = Layout::kScattered});
    trial.options.mask = Mask::window(50, 20);
    trial.sees = [](const Place& at) {
      return at.position - 50 <= at.key && at.key <= at.position + 20;
    };
    trial.options.softcap = 1.5;
    trial.options.dropout_p = 0.3;
    trial.options.seed = 0x123456789;
    trial.add_alibi();
    trial.add_bias({2, 6, 70, 150});
    trial.add_sinks();
    trial.check();
  }
}

TEST(CpuAttention, AllModifiersWithFewQueries) {
  const ThreadCount threads(3);
  for (const int q_len : {1, 5}) {
    Trial trial({.q_len = q_len, .k_len = 1500, .heads = 9, .kv_heads = 3});
    trial.options.causal = true;
    trial.options.softcap = 1.5;
    trial.options.dropout_p = 0.3;
    trial.add_alibi();
    trial.add_bias({1, 9, q_len, 1500});
    trial.add_sinks();
    trial.check();
    const AttentionInputs inputs{trial.q.view(), trial.k.view(), trial.v.view()};
    EXPECT_NE(explain(inputs, trial.options).find("decode"), std::string::npos);
  }
}

TEST(CpuAttention, OneQueryGivesTheSameBitsInEveryLayout) {
  for (const int kv_heads : {3, 6, 8}) {
    Sizes sizes{.q_len = 1, .heads = 2 * kv_heads, .kv_heads = kv_heads, .dim = 72, .v_dim = 85};
    const Trial row_major(sizes);
    sizes.layout = Layout::kScattered;
    const Trial scattered(sizes);
    on_each_instruction_set([&] { EXPECT_EQ(scattered.run()["out"], row_major.run()["out"]); });
  }
}

TEST(CpuAttention, ALargeSoftcapLosesNoAccuracy) {
  for (const double cap : {1e4, 1e300}) {
    Trial trial({});
    trial.options.softcap = cap;
    trial.check();
  }
}

TEST(CpuAttention, MinusInfinityInTheBiasHidesKeys) {
  Trial trial({});
  trial.add_bias({1, 1, 70, 150});
  trial.bias.value().fill([](std::int64_t n) { return n < 400 || n % 3 == 0 ? -INFINITY : 0.5; });
  trial.check();
}

TEST(CpuAttention, BiasGradientSumsOverEachBroadcastAxis) {
  const ThreadCount threads(6);
  for (int axes = 0; axes < 16; ++axes) {
    SCOPED_TRACE(axes);
    Trial trial({.batch = 2, .q_len = 130, .heads = axes % 3 == 0 ? 4 : 2, .dim = 64});
    Shape shape{2, trial.sizes.heads, 130, 150};
    for (int axis = 0; axis < 4; ++axis) {
      if ((axes >> axis & 1) != 0) shape[axis] = 1;
    }
    trial.add_bias(shape);
    if (axes % 5 < 2) trial.add_sinks();
    trial.check();
  }
}

TEST(CpuAttention, AnUnknownInstructionSetIsRefused) {
  setenv("ATTNKIT_CPU_ISA", "mmx", 1);
  EXPECT_THROW((void)Trial({}).run(), ValueError);
  unsetenv("ATTNKIT_CPU_ISA");
}

}  // namespace
}  // namespace attnkit::testing
