// The short cuts along a row's keys agree with its bits, and take few steps.
#include <gtest/gtest.h>

#include <deque>
#include <functional>

#include "core/describe.h"
#include "cpu/visibility.h"
#include "cpu_arrays.h"

namespace attnkit::testing {
namespace {

/// A mask over one sequence with two heads. Nothing reads its queries or keys.
class Masked {
 public:
  Masked(const Mask& mask, int q_len, int k_len)
      : planned_(problem_of(mask, q_len, k_len), {}),
        unit_{.sequence = {0, 0, q_len, 0, k_len}, .group = 2} {}

  [[nodiscard]] const MaskProgram& program() const { return planned_.program(); }
  [[nodiscard]] const cpu::Unit& unit() const { return unit_; }

  [[nodiscard]] std::uint64_t keys_in(int cell, int head, int row) const {
    const std::uint64_t high = program().bits(unit_.sequence, head, row, 2 * cell + 1);
    return high << 32 | program().bits(unit_.sequence, head, row, 2 * cell);
  }

  /// Calls `visit(first_cell, coverage)` for each step of a panel's survey.
  template <class Visit>
  void survey(const cpu::Panel& panel, Visit visit) const {
    cpu::Survey survey;
    for (int first = 0; first < unit_.cells(); first = survey.next_cell) {
      survey.advance(program(), panel, {first, unit_.cells()});
      visit(first, survey.coverage);
    }
  }

  [[nodiscard]] int steps_of(std::int64_t panel) const {
    int steps = 0;
    survey({unit_, panel}, [&](int /*first*/, Coverage /*cells*/) { ++steps; });
    return steps;
  }

 private:
  static AttentionProblem problem_of(const Mask& mask, int q_len, int k_len) {
    static float unread = 0;
    const TensorView q = TensorView::contiguous(&unread, DType::kFloat32, {1, q_len, 2, 1});
    const TensorView k = TensorView::contiguous(&unread, DType::kFloat32, {1, k_len, 1, 1});
    AttentionOptions options;
    options.mask = mask;
    return describe(AttentionInputs{q, k, k}, options);
  }

  cpu::PlannedMask planned_;
  cpu::Unit unit_;
};

constexpr int kRows = 50, kKeys = 20000;

/// Draws a mask, and its definition.
class RandomMasks {
 public:
  struct Drawn {
    Mask mask;
    std::function<bool(int head, int row, int key)> sees;
  };

  explicit RandomMasks(int seed) : random_(seed) {}

  Drawn expression(int leaves) {
    if (leaves == 1) return leaf();
    const int left = 1 + below(leaves - 1);
    const Drawn a = expression(left), b = expression(leaves - left);
    const bool both = below(3) == 0;
    return {both ? a.mask & b.mask : a.mask | b.mask, [=](int head, int row, int key) {
              return a.sees(head, row, key) == both ? b.sees(head, row, key) : !both;
            }};
  }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  template <class ValueOf>
  TensorView keep(const Shape& shape, DType dtype, ValueOf value_of) {
    return arrays_.emplace_back(shape, dtype).fill(value_of).view();
  }

  Drawn leaf() {
    constexpr int kShift = kKeys - kRows;
    const int at = below(kKeys), size = 1 + below(1 << below(13));
    const auto noise = [=](std::int64_t n) { return (n * 2654435761 + at) % 1009; };
    switch (below(5)) {
      case 0:
        return {Mask::window(at + size, -at), [=](int /*head*/, int row, int key) {
                  return Range{at, at + size + 1}.contains(row + kShift - key);
                }};
      case 1: {
        const auto start = [=](std::int64_t n) { return at + noise(n) - 500; };
        const auto end = [=](std::int64_t n) { return start(n) + size; };
        return {Mask::ranges(keep({1, 2, kRows}, DType::kInt32, start),
                             keep({1, 2, kRows}, DType::kInt32, end)),
                [=](int head, int row, int key) {
                  return start(head * kRows + row) <= key && key < end(head * kRows + row);
                }};
      }
      case 2: {
        const auto id = [=](std::int64_t token) { return noise(token / size) % 40; };
        return {Mask::documents(keep({kKeys}, DType::kInt64, id)),
                [=](int /*head*/, int row, int key) { return id(row + kShift) == id(key); }};
      }
      case 3:
        return {Mask::row_ends(keep({kRows}, DType::kInt32, [=](auto /*row*/) { return size; })),
                [=](int /*head*/, int /*row*/, int key) { return key < size; }};
      default: {
        const int block = 8 + size % 100, heads = 1 + at % 2, rarity = 1 << below(10);
        const int rows = ceil_div(kRows, block), columns = ceil_div(kKeys, block);
        const auto flag = [=](std::int64_t n) { return noise(n) % rarity == 0; };
        return {Mask::blocks(keep({1, heads, rows, columns}, DType::kBool, flag), block),
                [=](int head, int row, int key) {
                  return flag((head % heads * rows + row / block) * columns + key / block);
                }};
      }
    }
  }

  std::mt19937 random_;
  std::deque<Array> arrays_;
};

template <class Check>
void for_random_masks(Check check) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    RandomMasks masks(seed);
    const auto [mask, sees] = masks.expression(1 + seed % 5);
    check(Masked(mask, kRows, kKeys), sees, seed % 2, seed % kRows);
  }
}

TEST(CpuVisibility, BitsFollowTheDefinition) {
  for_random_masks([](const Masked& masked, const auto& sees, int head, int row) {
    for (int key = 0; key < masked.unit().cells() * 64; ++key) {
      ASSERT_EQ(masked.keys_in(key / 64, head, row) >> key % 64 & 1,
                key < kKeys && sees(head, row, key))
          << key;
    }
  });
}

TEST(CpuVisibility, NextVisiblePassesNoVisibleKey) {
  for_random_masks([](const Masked& masked, const auto& sees, int head, int row) {
    for (int key = kKeys - 1, visible = kMaxLength; key >= 0; --key) {
      if (sees(head, row, key)) visible = key;
      const int next = masked.program().next_visible(masked.unit().sequence, head, row, key);
      ASSERT_TRUE(key <= next && next <= visible) << key;
    }
  });
}

TEST(CpuVisibility, ASurveyFindsEveryCellThatAPanelSees) {
  for_random_masks([](const Masked& masked, const auto& /*sees*/, int index, int /*row*/) {
    const cpu::Panel panel(masked.unit(), index);
    std::vector<Coverage> found(masked.unit().cells() + kCellsPerCoverage);
    masked.survey(panel, [&](int first, Coverage cells) {
      for (int bit = 0; bit < kCellsPerCoverage; ++bit) {
        found[first + bit] = {cells.any >> bit & 1, cells.all >> bit & 1};
      }
    });
    for (int cell = 0; cell < masked.unit().cells(); ++cell) {
      cpu::VisibleKeys visible;
      cpu::find_visible_keys(masked.program(), panel, cell, visible);
      for (int row = 0; row < panel.rows; ++row) {
        const std::uint64_t keys = masked.keys_in(cell, panel.head(row), panel.token(row));
        ASSERT_EQ(std::uint64_t{visible.words[1].at[row]} << 32 | visible.words[0].at[row], keys);
        ASSERT_TRUE(found[cell].any != 0 || keys == 0) << cell;
        ASSERT_TRUE(found[cell].all == 0 || ~keys == 0) << cell;
      }
    }
  });
}

TEST(CpuVisibility, ASurveyTakesNoMoreStepsAmongMoreHiddenKeys) {
  for (const int length : {1 << 14, 1 << 19}) {
    SCOPED_TRACE(length);
    const int blocks = length / 256;
    Array ids({length}, DType::kInt32), ends({length}, DType::kInt32);
    Array flags({1, 1, 1, blocks}, DType::kBool);
    const Mask documents = Mask::documents(ids.fill([](auto n) { return n / 1024; }).view());
    const Mask first_keys = Mask::row_ends(ends.fill([](auto /*n*/) { return 4; }).view());
    const Mask one_column =
        Mask::blocks(flags.fill([&](auto n) { return n == blocks / 2; }).view(), 256);
    for (const Mask& mask : {documents, Mask::window(500, 0) | first_keys, one_column,
                             (documents & Mask::causal()) | one_column}) {
      const Masked masked(mask, length, length);
      EXPECT_LE(masked.steps_of(masked.unit().panels() / 4), 8);
    }
  }
}

}  // namespace
}  // namespace attnkit::testing
