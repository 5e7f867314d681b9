// bf16 arrays, which AMX pads, packs and scales in its own way.
#include <gtest/gtest.h>

#include <array>

#include "cpu/instruction_set.h"
#include "cpu_trial.h"

namespace attnkit::testing {
namespace {

Trial bf16_trial(Sizes sizes) {
  sizes.dtype = DType::kBFloat16;
  return Trial(sizes);
}

TEST(CpuBf16, HeadDimensionsAroundPairsAndRegisters) {
  for (const int dim : {1, 2, 15, 31, 32, 33, 64, 97, 192}) {
    SCOPED_TRACE(dim);
    bf16_trial({.q_len = 35, .k_len = 67, .dim = dim, .v_dim = 193 - dim}).check();
  }
}

TEST(CpuBf16, LengthsAroundPairsAndRegisters) {
  for (const int q_len : {9, 16, 31, 33, 64, 113}) {
    for (const int k_len : {1, 2, 31, 33, 64, 161}) {
      SCOPED_TRACE(std::to_string(q_len) + " x " + std::to_string(k_len));
      Trial trial = bf16_trial({.q_len = q_len, .k_len = k_len});
      trial.check();
      trial.options.causal = true;
      trial.check();
    }
  }
}

TEST(CpuBf16, KeysBeforeAWindowMayHoldNan) {
  for (const int width : {0, 7, 40, 41}) {
    Trial trial = bf16_trial({.heads = 1, .kv_heads = 1});
    trial.options.mask = Mask::window(width, 0);
    trial.sees = [=](const Place& at) {
      return at.position - width <= at.key && at.key <= at.position;
    };
    const Outcome clean = trial.run();
    trial.check();
    const int hidden = trial.sizes.k_len - trial.sizes.q_len - width;
    for (int n = 0; n < hidden * trial.sizes.dim; ++n) trial.k.set(n, NAN), trial.v.set(n, NAN);
    EXPECT_TRUE(trial.run() == clean);
  }
}

TEST(CpuBf16, RowsThatSeeNothingMayHoldNan) {
  Trial trial = bf16_trial({.q_len = 50, .k_len = 20});
  trial.options.causal = true;
  for (Array* array : {&trial.q, &trial.d_out, &trial.d_lse}) array->set(0, NAN);
  trial.check();
}

TEST(CpuBf16, ZeroAndNegativeScales) {
  for (const double scale : {0.0, -0.3}) {
    Trial trial = bf16_trial({});
    trial.options.causal = true;
    trial.options.scale = scale;
    trial.check();
  }
}

TEST(CpuBf16, TheMaximumMayRiseSlowlyOrSteeply) {
  for (const double rise : {0.01, 0.08, 3.0}) {
    Trial trial = bf16_trial({.k_len = 700});
    trial.add_bias({1, 1, 1, 700});
    trial.bias.value().fill(
        [&](std::int64_t key) { return rise * static_cast<double>(key - 700); });
    trial.check();
  }
}

// A stale maximum would leave it a weight that bf16 rounds, and the output would show that.
TEST(CpuBf16, TheHeaviestKeyWeighsExactlyOneInAnyTile) {
  constexpr double kValue = 255.0 / 128;
  for (const double rise : {0.75, 3.5, 5.25}) {
    SCOPED_TRACE(rise);
    Trial trial = bf16_trial({});
    trial.q.fill([](std::int64_t) { return 0; });
    trial.v.fill([](std::int64_t) { return kValue; });
    trial.add_bias({1, 1, 1, trial.sizes.k_len});
    trial.bias.value().fill([](std::int64_t key) { return key == 0 ? 0 : -INFINITY; });
    trial.bias.value().set(trial.sizes.k_len - 1, rise);
    on_each_instruction_set([&] {
      const std::vector<double> out = trial.run()["out"];
      EXPECT_EQ(out, std::vector<double>(out.size(), kValue));
    });
  }
}

TEST(CpuBf16, OneKeyWithAHugeScoreGivesItsValue) {
  for (const double key : {133120.0, -133120.0}) {
    Trial trial = bf16_trial({.q_len = 40, .k_len = 1, .dim = 96, .v_dim = 96});
    trial.q.fill([](std::int64_t) { return 133120; });
    trial.k.fill([&](std::int64_t) { return key; });
    trial.d_lse.fill([](std::int64_t) { return 0; });
    Outcome expected = trial.reference();
    on_each_instruction_set([&] {
      Outcome outcome = trial.run();
      EXPECT_EQ(outcome["out"], expected["out"]);
      EXPECT_LE(error_of(outcome["dv"], expected["dv"]), tolerance_of(DType::kBFloat16));
      EXPECT_EQ(outcome["dq"], std::vector<double>(outcome["dq"].size()));
    });
  }
}

TEST(CpuBf16, EveryLayoutGivesTheSameBits) {
  const Trial row_major = bf16_trial({.dim = 72, .v_dim = 85});
  const Trial scattered = bf16_trial({.dim = 72, .v_dim = 85, .layout = Layout::kScattered});
  on_each_instruction_set([&] { EXPECT_TRUE(scattered.run() == row_major.run()); });
}

TEST(CpuBf16, OneHeadIsRightHoweverItIsCut) {
  for (const int count : {2, 7, 16}) {
    const ThreadCount threads(count);
    Trial trial = bf16_trial({.q_len = 450, .k_len = 900, .heads = 1, .kv_heads = 1, .dim = 72});
    trial.options.causal = true;
    trial.add_sinks();
    trial.check();
    EXPECT_TRUE(trial.run() == trial.run());
  }
}

#ifdef __x86_64__
TEST(CpuBf16, AmxIsConfiguredAfreshAndReleased) {
  if (cpu::fastest_instruction_set().name != "amx") GTEST_SKIP() << "this processor has no amx";
  const ThreadCount threads(1);
  const Trial trial = bf16_trial({});
  const Outcome expected = trial.run();

  // As another library might leave it: palette 1, with one register of one line of four bytes.
  std::array<std::uint8_t, 64> configuration{1};
  configuration[16] = 4, configuration[48] = 1;
  asm volatile("ldtilecfg %0" : : "m"(configuration));
  EXPECT_TRUE(trial.run() == expected);
  asm volatile("sttilecfg %0" : "=m"(configuration));
  EXPECT_EQ(configuration[0], 0);
}
#endif

}  // namespace
}  // namespace attnkit::testing
