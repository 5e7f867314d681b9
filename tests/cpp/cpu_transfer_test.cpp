#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "cpu/arrays.h"
#include "cpu/instruction_set.h"
#include "cpu_trial.h"

namespace attnkit::cpu {
namespace {

/// Whole vectors and squares, and a ragged edge of both.
constexpr int kRows = 37, kLength = 83, kMissingRow = 20;

template <class Element>
ArrayRows rows_of(std::vector<Element>& elements, DType dtype) {
  const TensorView array = TensorView::contiguous(elements.data(), dtype, {1, 1, kRows, kLength});
  ArrayRows rows = rows_at(array, kRows, kLength, [](int row) { return Index{0, 0, row, 0}; });
  rows.starts[kMissingRow] = nullptr;
  return rows;
}

/// Any bits, with ties, overflows and NaNs among them.
std::vector<float> awkward_floats() {
  std::mt19937 random(1);
  std::vector<float> values(std::size_t{kRows} * kLength);
  for (float& value : values) {
    const auto bits = static_cast<std::uint32_t>(random());
    const std::uint32_t kinds[] = {bits, (bits & 0xFFFF0000) | 0x8000, bits | 0x7F7F0000,
                                   (bits & 0x8000FFFF) | 0x7F800000};
    value = bits_as<float>(kinds[random() % 4]);
  }
  return values;
}

void expect_rounded(const std::vector<float>& values, const std::vector<std::uint16_t>& stored) {
  for (std::size_t at = 0; at < values.size(); ++at) {
    if (at / kLength == kMissingRow) {
      ASSERT_EQ(stored[at], 1);
    } else if (std::isnan(values[at])) {
      ASSERT_TRUE(std::isnan(from_bfloat16(stored[at])));
    } else {
      ASSERT_EQ(stored[at], to_bfloat16(values[at])) << values[at];
    }
  }
}

TEST(CpuTransfer, VectorsRoundToBFloat16AsScalarsDo) {
  std::vector<float> values = awkward_floats();
  testing::on_each_instruction_set([&] {
    const TileKernels<float>& kernels = chosen_kernels<float>();
    std::vector<Tile<float>> tiles(tiles_for(kLength));
    std::vector<std::uint16_t> by_rows(values.size(), 1), by_columns = by_rows;
    kernels.load_rows(rows_of(values, DType::kFloat32), 1, tiles.data());
    kernels.store_rows(tiles.data(), rows_of(by_rows, DType::kBFloat16));
    kernels.load_columns(rows_of(values, DType::kFloat32), 1, tiles.data());
    kernels.store_columns(tiles.data(), for_every_row(1.0F), rows_of(by_columns, DType::kBFloat16));
    expect_rounded(values, by_rows);
    expect_rounded(values, by_columns);
  });
}

}  // namespace
}  // namespace attnkit::cpu
