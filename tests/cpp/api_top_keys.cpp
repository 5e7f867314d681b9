// The indexer through the public C++ API.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "attnkit/attnkit.h"
#include "cpu_arrays.h"

namespace attnkit::testing {
namespace {

class TopKeysApi : public ::testing::Test {
 protected:
  static constexpr int kQueries = 70, kKeys = 75, kHeads = 9, kDim = 67, kCount = 12;

  Array drawn(const Shape& shape) {
    return Array(shape, DType::kFloat64, Layout::kScattered).randomise(random_);
  }

  /// One row after another, by a stable sort of each one's visible keys.
  [[nodiscard]] std::vector<std::int32_t> expected() const {
    const std::vector<double> q = q_.values(), k = k_.values(), weights = weights_.values();
    std::vector<std::int32_t> rows;
    for (int row = 0; row < kQueries; ++row) {
      std::vector<std::int32_t> keys(row + kKeys - kQueries + 1);
      std::iota(keys.begin(), keys.end(), 0);
      std::ranges::stable_sort(keys, std::greater(), [&](std::ptrdiff_t key) {
        double score = 0;
        for (std::ptrdiff_t at = std::ptrdiff_t{row} * kHeads; at / kHeads == row; ++at) {
          const auto head = q.begin() + at * kDim;
          const double dot = std::inner_product(head, head + kDim, k.begin() + key * kDim, 0.0);
          score += weights[at] * std::max(dot, 0.0);
        }
        return score;
      });
      keys.resize(std::min<std::size_t>(keys.size(), kCount));
      std::ranges::sort(keys);
      keys.resize(kCount, -1);
      rows.insert(rows.end(), keys.begin(), keys.end());
    }
    return rows;
  }

  [[nodiscard]] TopKeysInputs inputs() const { return {q_.view(), k_.view(), weights_.view()}; }

  std::mt19937 random_{std::random_device{}()};
  Array q_ = drawn({1, kQueries, kHeads, kDim}), k_ = drawn({1, kKeys, kDim});
  Array weights_ = drawn({1, kQueries, kHeads});
  std::vector<std::int32_t> found_ = std::vector(std::size_t{kQueries} * kCount, -7);
  TensorView out_ = TensorView::contiguous(found_.data(), DType::kInt32, {1, 1, kQueries, kCount});
};

TEST_F(TopKeysApi, IsCausalByDefault) {
  top_keys(inputs(), kCount, out_);
  EXPECT_EQ(found_, expected());
  EXPECT_TRUE(explain_top_keys(inputs(), kCount).starts_with("cpu"));
}

TEST_F(TopKeysApi, WritesThroughNegativeStrides) {
  out_.data = &found_.back();
  out_.strides = {0, 0, -kCount, -1};
  top_keys(inputs(), kCount, out_);
  std::ranges::reverse(found_);
  EXPECT_EQ(found_, expected());
}

TEST_F(TopKeysApi, RefusesAResultThatDoesNotFit) {
  EXPECT_THROW(top_keys(inputs(), kCount + 1, out_), ValueError);
  EXPECT_THROW(top_keys(inputs(), -1, out_), ValueError);
  out_.strides[2] = 1;
  EXPECT_THROW(top_keys(inputs(), kCount, out_), ValueError);
  out_.dtype = DType::kFloat32;
  EXPECT_THROW(top_keys(inputs(), kCount, out_), TypeError);
}

}  // namespace
}  // namespace attnkit::testing
