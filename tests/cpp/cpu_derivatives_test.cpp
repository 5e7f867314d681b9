// Attention's forward-mode and second derivatives.
#include <gtest/gtest.h>

#include <algorithm>

#include "cpu_derivative_trial.h"

namespace attnkit::testing {
namespace {

void add_window(Trial& trial, int left, int right) {
  trial.options.mask = Mask::window(left, right);
  trial.sees = [=](const Place& at) {
    return at.position - left <= at.key && at.key <= at.position + right;
  };
}

void add_every_modifier(Trial& trial, const Shape& of_bias) {
  trial.options.softcap = 1.5;
  trial.options.dropout_p = 0.3;
  trial.options.seed = 7;
  trial.add_alibi();
  trial.add_bias(of_bias);
  trial.add_sinks();
}

TEST(CpuDerivatives, EveryDTypeAndLayout) {
  for (const DType dtype : {DType::kFloat64, DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (const Layout layout : {Layout::kRowMajor, Layout::kScattered}) {
      Trial trial(
          {.batch = 2, .heads = 4, .dim = 72, .v_dim = 19, .dtype = dtype, .layout = layout});
      if (layout == Layout::kScattered) {
        add_window(trial, 50, 20);
        add_every_modifier(trial, {2, 4, 70, 150});
      }
      DerivativeTrial(trial).check();
    }
  }
}

TEST(CpuDerivatives, EverySetOfTangents) {
  for (int absent = 0; absent < 32; ++absent) {
    SCOPED_TRACE(absent);
    Trial trial({.q_len = 40, .k_len = 70, .kv_heads = 1, .dtype = DType::kFloat64});
    trial.options.causal = true;
    add_every_modifier(trial, {1, 2, 40, 70});
    DerivativeTrial derivatives(trial);
    int bit = 0;
    for (const char* name : {"q", "k", "v", "bias", "sinks"}) {
      if ((absent >> bit++ & 1) != 0) derivatives.tangents.erase(name);
    }
    derivatives.check();
  }
}

TEST(CpuDerivatives, LengthsAroundTilesAndRowsThatSeeNothing) {
  for (const int q_len : {0, 1, 17, 129}) {
    for (const int k_len : {0, 1, 64, 135}) {
      SCOPED_TRACE(std::to_string(q_len) + " x " + std::to_string(k_len));
      Trial trial({.q_len = q_len, .k_len = k_len, .heads = 1, .kv_heads = 1, .v_dim = 130});
      trial.options.causal = true;
      DerivativeTrial(trial).check();
      trial.add_sinks();
      DerivativeTrial(trial).check();
    }
  }
  Trial no_batch({.batch = 0});
  DerivativeTrial(no_batch).check();
}

TEST(CpuDerivatives, ScalesAndCapsAtTheEndsOfTheirRanges) {
  for (const auto& [scale, cap] : {std::pair{0.0, 2.0}, {-0.3, 2.0}, {0.2, 1e300}, {0.2, 1e-30}}) {
    Trial trial({});
    trial.options.causal = true;
    trial.options.scale = scale;
    trial.options.softcap = cap;
    DerivativeTrial(trial).check();
  }
}

TEST(CpuDerivatives, Fp64ArithmeticOnFp32Arrays) {
  Trial trial({});
  trial.options.fp64_arithmetic = true;
  trial.d_lse = Array({1, 70, 2}, DType::kFloat64).randomise(trial.random);
  DerivativeTrial(trial).check();
}

TEST(CpuDerivatives, PackedSequencesWithEmptyOnesAndUnusedTokens) {
  Trial trial({.q_len = 230, .k_len = 300, .heads = 4, .packed = true});
  trial.pack({3, 3, 73, 80, 220}, {2, 10, 150, 150, 290});
  trial.options.causal = true;
  add_every_modifier(trial, {4, 1, 140, 140});
  DerivativeTrial(trial).check();
}

TEST(CpuDerivatives, ABiasThatBroadcastsAndHoldsMinusInfinity) {
  const ThreadCount threads(6);
  for (int axes = 0; axes < 16; ++axes) {
    SCOPED_TRACE(axes);
    Trial trial({.batch = 2, .q_len = 70, .k_len = 80, .heads = 4, .dim = 8, .v_dim = 8});
    Shape shape{2, 4, 70, 80};
    for (int axis = 0; axis < 4; ++axis) {
      if ((axes >> axis & 1) != 0) shape[axis] = 1;
    }
    trial.add_bias(shape);
    for (std::int64_t n = 1; n < trial.bias.value().view().elements(); n += 3) {
      trial.bias.value().set(n, -INFINITY);
    }
    if (axes % 3 == 0) trial.add_sinks();
    DerivativeTrial(trial).check();
  }
}

TEST(CpuDerivatives, GatheredKeys) {
  constexpr int kQueries = 5, kKeys = 2000, kSelected = 70;
  for (const int heads : {1, 24}) {
    Trial trial({.q_len = kQueries, .k_len = kKeys, .heads = heads, .kv_heads = 1});
    std::vector<int> keys(kQueries * kSelected);
    for (int& key : keys) key = static_cast<int>(trial.random() % kKeys);
    Array indices({1, 1, kQueries, kSelected}, DType::kInt32);
    trial.options.mask =
        Mask::selected(indices.fill([&](std::int64_t n) { return keys[n]; }).view());
    trial.sees = [&](const Place& at) {
      return std::ranges::count(std::span(keys).subspan(at.row * kSelected, kSelected), at.key) > 0;
    };
    add_every_modifier(trial, {1, 1, kQueries, kKeys});
    const AttentionInputs inputs{trial.q.view(), trial.k.view(), trial.v.view()};
    EXPECT_NE(explain(inputs, trial.options).find("gathers"), std::string::npos);
    DerivativeTrial(trial).check();
  }
}

TEST(CpuDerivatives, ValuesThatAreTheKeysGetOneProduct) {
  Trial trial({});
  trial.options.softcap = 2;
  trial.v = trial.k;
  DerivativeTrial derivatives(trial);
  derivatives.tangents.at("v") = derivatives.tangents.at("k");
  Outcome expected = derivatives.reference();
  std::ranges::transform(expected["dk"], expected["dv"], expected["dk"].begin(), std::plus{});
  derivatives.check(expected);
}

TEST(CpuDerivatives, NanReachesOnlyWhatTheMaskJoinsToIt) {
  for (const std::string name : {"q", "k", "v", "t_q", "t_k", "t_v", "t_bias"}) {
    SCOPED_TRACE(name);
    Trial trial({.q_len = 150});
    add_window(trial, 9, 2);
    trial.options.softcap = 2;
    trial.add_bias({1, 2, 150, 150});
    DerivativeTrial derivatives(trial);
    std::map<std::string, Array> arrays{{"q", trial.q}, {"k", trial.k}, {"v", trial.v}};
    for (const auto& [of, tangent] : derivatives.tangents) arrays.emplace("t_" + of, tangent);
    // In a token that few others meet, or at a hidden score of the bias.
    arrays.at(name).set(40 * 48 + 50, NAN);
    derivatives.check();
  }
}

TEST(CpuDerivatives, RowsThatSeeNothingMayHoldNan) {
  Trial trial({.q_len = 5, .k_len = 2});
  trial.options.causal = true;
  DerivativeTrial derivatives(trial);
  for (Array* array : {&trial.q, &trial.d_out, &trial.d_lse, &derivatives.tangents.at("q")}) {
    array->set(0, NAN);
  }
  derivatives.check();
}

TEST(CpuDerivatives, AHugeShiftOfEqualScoresChangesNothing) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    Trial trial({.dtype = dtype});
    trial.q.fill([](std::int64_t) { return 0; });
    trial.add_bias({1, 1, 1, 150});
    trial.bias.value().fill([](std::int64_t) { return 0; });
    DerivativeTrial derivatives(trial);
    const Outcome expected = derivatives.reference();
    trial.bias.value().fill([](std::int64_t) { return -1e9; });
    for (const bool saves_lse_terms : {false, true}) {
      derivatives.saves_lse_terms = saves_lse_terms;
      derivatives.check(expected);
    }
  }
}

TEST(CpuDerivatives, AKeyWithAllTheWeightPassesOnItsValuesTangent) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    Trial trial({.q_len = 70, .k_len = 1, .heads = 1, .kv_heads = 1, .dtype = dtype});
    trial.options.scale = 1e7;
    trial.d_lse.fill([](std::int64_t) { return 0; });
    const DerivativeTrial derivatives(trial);
    const std::vector<double> t_v = derivatives.tangents.at("v").values();
    on_each_instruction_set([&] {
      Outcome outcome = derivatives.run();
      for (std::size_t n = 0; n < outcome["out"].size(); ++n) {
        ASSERT_EQ(outcome["out"][n], t_v[n % t_v.size()]);
      }
      for (const char* name : {"dq", "dk", "dv"}) {
        EXPECT_EQ(outcome[name], std::vector<double>(outcome[name].size())) << name;
      }
    });
  }
}

TEST(CpuDerivatives, OneHeadIsRightAndRepeatsHoweverItIsCut) {
  for (const auto& [q_len, k_len] : {std::pair{300, 300}, {3, 4000}, {1100, 40}}) {
    Trial trial({.q_len = q_len, .k_len = k_len, .heads = 1, .kv_heads = 1, .dim = 72});
    trial.options.causal = q_len <= k_len;
    trial.add_sinks();
    const DerivativeTrial derivatives(trial);
    const Outcome expected = derivatives.reference();
    for (const int count : {1, 7}) {
      SCOPED_TRACE(std::to_string(count) + " threads, " + std::to_string(q_len) + " queries");
      const ThreadCount threads(count);
      derivatives.check(expected);
      EXPECT_TRUE(derivatives.run() == derivatives.run());
    }
  }
}

}  // namespace
}  // namespace attnkit::testing
