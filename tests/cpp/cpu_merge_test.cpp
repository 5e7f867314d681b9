#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "cpu_trial.h"

namespace attnkit::testing {
namespace {

constexpr int kRows = 150, kDim = 70, kParts = 3;

struct OwnedPartial {
  explicit OwnedPartial(DType dtype, Layout layout = Layout::kRowMajor)
      : out({2, kRows / 2, kDim}, dtype, layout),
        lse({2, kRows / 2}, dtype == DType::kFloat64 ? dtype : DType::kFloat32, layout) {}

  [[nodiscard]] Partial view() const { return {out.view(), lse.view()}; }

  Array out, lse;
};

/// Part p is empty, and its output NaN, in the rows whose bit p is set.
std::vector<OwnedPartial> random_parts(DType dtype) {
  std::mt19937 random(2);
  std::vector<OwnedPartial> parts;
  for (int index = 0; index < kParts; ++index) {
    OwnedPartial& part =
        parts.emplace_back(dtype, index == 1 ? Layout::kScattered : Layout::kRowMajor);
    part.out.randomise(random);
    part.lse.randomise(random);
    for (std::int64_t row = 0; row < kRows; ++row) {
      if ((row >> index & 1) == 0) continue;
      part.lse.set(row, -INFINITY);
      part.out.set(row * kDim, NAN);
    }
  }
  return parts;
}

std::vector<Partial> views_of(const std::vector<OwnedPartial>& parts) {
  std::vector<Partial> views(parts.size());
  std::ranges::transform(parts, views.begin(), &OwnedPartial::view);
  return views;
}

struct Merged {
  std::vector<double> out = std::vector<double>(std::size_t{kRows} * kDim);
  std::vector<double> lse = std::vector<double>(kRows);
};

Merged reference_merge(const std::vector<OwnedPartial>& parts) {
  Merged merged;
  std::vector<double> sums(kRows);
  for (const OwnedPartial& part : parts) {
    const std::vector<double> out = part.out.values(), lse = part.lse.values();
    for (int row = 0; row < kRows; ++row) sums[row] += std::exp(lse[row]);
    for (int n = 0; n < kRows * kDim; ++n) {
      if (lse[n / kDim] != -INFINITY) merged.out[n] += std::exp(lse[n / kDim]) * out[n];
    }
  }
  for (int n = 0; n < kRows * kDim; ++n) merged.out[n] /= std::max(sums[n / kDim], 1e-300);
  for (int row = 0; row < kRows; ++row) merged.lse[row] = std::log(sums[row]);
  return merged;
}

TEST(CpuMerge, MatchesTheDefinitionEvenInPlace) {
  for (const DType dtype : {DType::kFloat64, DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    on_each_instruction_set([&] {
      const std::vector<OwnedPartial> parts = random_parts(dtype);
      const Merged expected = reference_merge(parts);
      for (const OwnedPartial& merged : {OwnedPartial(dtype), parts[1]}) {
        merge(views_of(parts), merged.view());
        EXPECT_LE(error_of(merged.out.values(), expected.out), tolerance_of(dtype));
        EXPECT_LE(error_of(merged.lse.values(), expected.lse),
                  tolerance_of(merged.lse.view().dtype));
      }
    });
  }
}

TEST(CpuMerge, GradientsMatchFiniteDifferences) {
  std::mt19937 random(3);
  std::vector<OwnedPartial> parts = random_parts(DType::kFloat64);
  const std::vector<OwnedPartial> d_parts = random_parts(DType::kFloat64);
  OwnedPartial d_merged(DType::kFloat64);
  const std::vector<double> d_out = d_merged.out.randomise(random).values();
  const std::vector<double> d_lse = d_merged.lse.randomise(random).values();
  merge_backward(views_of(parts), d_merged.view(), views_of(d_parts));

  const auto loss = [&] {
    const Merged merged = reference_merge(parts);
    double sum = std::inner_product(d_out.begin(), d_out.end(), merged.out.begin(), 0.0);
    for (int row = 0; row < kRows; ++row) {
      if (merged.lse[row] != -INFINITY) sum += d_lse[row] * merged.lse[row];
    }
    return sum;
  };
  for (int part = 0; part < kParts; ++part) {
    for (const auto member : {&OwnedPartial::out, &OwnedPartial::lse}) {
      Array& input = parts[part].*member;
      const std::vector<double> start = input.values(), gradient = (d_parts[part].*member).values();
      std::vector<double> direction(start.size());
      std::ranges::generate(direction, [&] { return std::normal_distribution<double>()(random); });
      const auto loss_at = [&](double step) {
        input.fill([&](std::int64_t n) { return start[n] + step * direction[n]; });
        return loss();
      };
      EXPECT_NEAR(std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0),
                  (loss_at(1e-5) - loss_at(-1e-5)) / 2e-5, 1e-6);
      loss_at(0);
    }
  }
}

}  // namespace
}  // namespace attnkit::testing
