// Latent attention and latent decoding through the public C++ API.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "attnkit/attnkit.h"
#include "core/describe.h"
#include "cpu_arrays.h"

namespace attnkit::testing {
namespace {

class MlaApi : public ::testing::Test {
 protected:
  static constexpr int kLength = 70, kHeads = 3, kDim = 67, kRank = 75;

  Array drawn(const Shape& shape) {
    return Array(shape, DType::kFloat64, Layout::kScattered).randomise(random_);
  }

  /// Every token's key or value, one element at a time.
  [[nodiscard]] Array expanded(const Array& weights) const {
    const std::vector<double> latents = latents_.values(), matrix = weights.values();
    constexpr int kWidth = kHeads * kDim;
    return Array({1, kLength, kHeads, kDim}, DType::kFloat64).fill([&](std::int64_t n) {
      double sum = 0;
      for (int r = 0; r < kRank; ++r) {
        sum += latents[n / kWidth * kRank + r] * matrix[r * kWidth + n % kWidth];
      }
      return sum;
    });
  }

  [[nodiscard]] MlaInputs inputs() const {
    return {q_.view(), latents_.view(), w_up_k_.view(), w_up_v_.view()};
  }

  std::mt19937 random_{std::random_device{}()};
  Array q_ = drawn({1, kLength, kHeads, kDim}), latents_ = drawn({1, kLength, kRank});
  Array w_up_k_ = drawn({kRank, kHeads, kDim}), w_up_v_ = drawn({kRank, kHeads, kDim});
  Array out_{{1, kLength, kHeads, kDim}, DType::kFloat64};
};

TEST_F(MlaApi, EqualsCausalAttentionOnExpandedKeysAndValues) {
  const Array k = expanded(w_up_k_), v = expanded(w_up_v_);
  const Array expected({1, kLength, kHeads, kDim}, DType::kFloat64);
  attention({q_.view(), k.view(), v.view()}, {expected.view()}, {.causal = true});
  mla_attention(inputs(), {out_.view()});
  EXPECT_LT(error_of(out_.values(), expected.values()), 1e-12);
  EXPECT_TRUE(explain_mla(inputs()).starts_with("cpu"));
}

TEST_F(MlaApi, AMismatchNamesBothArguments) {
  MlaInputs mismatched = inputs();
  --mismatched.w_up_v.shape[0];
  try {
    mla_attention(mismatched, {out_.view()});
    FAIL() << "nothing was thrown";
  } catch (const ValueError& error) {
    EXPECT_STREQ(error.what(),
                 "w_up_v: expected rank 75 like kv_latent, got 74 in shape [74, 3, 67]");
  }
}

/// One sequence of three tokens in pages 1 and 0. Each is a latent of rank 1 and a RoPE key.
class MlaDecodeApi : public ::testing::Test {
 protected:
  TensorView q() { return TensorView::contiguous(q_.data(), DType::kFloat32, {1, 2, 1, 2}); }
  TensorView out() { return TensorView::contiguous(out_.data(), DType::kFloat32, {1, 2, 1, 1}); }
  LatentCache cache() {
    return {.tokens = TensorView::contiguous(tokens_.data(), DType::kFloat32, {2, 2, 2}),
            .lengths = TensorView::contiguous(&length_, DType::kInt32, {1}),
            .rank = 1,
            .block_table = TensorView::contiguous(table_.data(), DType::kInt32, {1, 2})};
  }

  std::array<float, 4> q_{0, 0, 0, 1};
  std::array<float, 8> tokens_{12, 100, NAN, NAN, 3, 0, 9, 0};
  std::array<float, 2> out_{};
  std::int32_t length_ = 3;
  std::array<std::int32_t, 2> table_{1, 0};
};

TEST_F(MlaDecodeApi, ScoresUseWholeRowsAndValuesOnlyTheLatent) {
  mla_decode(q(), cache(), {out()}, {.scale = 1.0});
  EXPECT_FLOAT_EQ(out_[0], 6);
  EXPECT_FLOAT_EQ(out_[1], 12);
  EXPECT_TRUE(explain_mla_decode(q(), cache(), {.scale = 1.0}).starts_with("cpu"));
}

TEST_F(MlaDecodeApi, PackedQueriesSeeAWrittenTokenThroughAWindow) {
  std::array<float, 2> token{5, 0};
  std::int32_t slot = 0;
  write_cache({cache().tokens}, {.k = TensorView::contiguous(token.data(), DType::kFloat32, {1, 2}),
                                 .slots = TensorView::contiguous(&slot, DType::kInt32, {1})});
  std::array<std::int32_t, 2> offsets{0, 2};
  mla_decode(TensorView::contiguous(q_.data(), DType::kFloat32, {2, 1, 2}), cache(),
             {TensorView::contiguous(out_.data(), DType::kFloat32, {2, 1, 1})},
             {.scale = 1.0,
              .mask = Mask::window(1, 0),
              .cu_seqlens_q = TensorView::contiguous(offsets.data(), DType::kInt32, {2})});
  EXPECT_FLOAT_EQ(out_[0], 6);
  EXPECT_FLOAT_EQ(out_[1], 7);
}

TEST_F(MlaDecodeApi, TheScaleIsRequired) {
  EXPECT_THROW(mla_decode(q(), cache(), {out()}, {}), ValueError);
}

TEST_F(MlaDecodeApi, BackendsSeeValuesThatAliasTheKeys) {
  const KvCache described = describe(q(), cache(), {.scale = 1.0}).cache;
  EXPECT_EQ(described.v.data, described.k.data);
  EXPECT_EQ(described.v.strides, described.k.strides);
  EXPECT_EQ(described.v.shape, (std::array<std::int64_t, 4>{2, 2, 1, 1}));
}

}  // namespace
}  // namespace attnkit::testing
