// The GPU's index arithmetic, run on the host against brute force.
#include "cuda/schedule/tiling.h"

#include <gtest/gtest.h>

#include <array>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "cuda/schedule/schedule.h"
#include "cuda/sm90/tile/swizzle.h"
#include "cuda/softmax/bias_sums.h"

namespace attnkit::gpu {
namespace {

class Tiling : public testing::Test {
 protected:
  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  Band draw_band() {
    const int low = draw(-40, 20);
    return {draw(0, 2) == 0 ? -kMaxLength : low, draw(0, 2) == 0 ? kMaxLength : low + draw(-3, 40)};
  }

  template <Axis kKept, int kKeptRows, int kPassingRows>
  void expect_walk_matches_the_band() {
    const Band band = draw_band();
    const Sequence sequence{0, 0, draw(0, 50), 0, draw(0, 50)};
    const auto visible = [&](int kept, int passing) {
      const int row = kKept == Axis::kQueries ? kept : passing;
      const int key = kKept == Axis::kQueries ? passing : kept;
      const int offset = key - (row + sequence.k_len - sequence.q_len);
      return row < sequence.q_len && key < sequence.k_len && band.low <= offset &&
             offset <= band.high;
    };
    std::map<int, int> visits;
    for (int first = 0; first < length_of(sequence, kKept); first += kKeptRows) {
      const BandWalk<kKept, kKeptRows, kPassingRows> walk(band, sequence, first);
      std::map<int, bool> partial;
      walk.for_each([&](int passing, bool is_partial) {
        partial[passing] = is_partial;
        EXPECT_EQ(walk.turn(passing), visits[passing]++);
      });
      EXPECT_EQ(walk.count(), std::ssize(partial));

      const int end = first + kKeptRows;
      const int rows = (kKept == Axis::kQueries ? std::min(end, sequence.q_len) : end) - first;
      for (int passing = 0; passing < 64; passing += kPassingRows) {
        int seen = 0;
        for (int at = 0; at < rows * kPassingRows; ++at) {
          seen += visible(first + at / kPassingRows, passing + at % kPassingRows) ? 1 : 0;
        }
        if (seen > 0) {
          ASSERT_TRUE(partial.contains(passing));
          EXPECT_EQ(partial[passing], seen < rows * kPassingRows);
        } else if (partial.contains(passing)) {
          EXPECT_TRUE(band.low > band.high && partial[passing]);
        }
      }
    }
  }

 private:
  std::mt19937 random_{1};
};

TEST_F(Tiling, BandWalksVisitExactlyTheVisibleTilesInTurn) {
  for (int trial = 0; trial < 2000 && !HasFailure(); ++trial) {
    expect_walk_matches_the_band<Axis::kQueries, 8, 5>();
    expect_walk_matches_the_band<Axis::kKeys, 8, 4>();
  }
}

TEST_F(Tiling, ScheduleDealsEveryTileOnceAndInOrder) {
  for (int trial = 0; trial < 500; ++trial) {
    const SequenceTable sequences{draw(1, 5), {}};
    Schedule schedule{.heads = draw(1, 7), .tiles_per_line = draw(1, 9)};
    schedule.lines = sequences.count * schedule.heads;
    schedule.lines_per_section = draw(1, 40);
    schedule.closing_lines = draw(0, schedule.lines);
    schedule.opens_with_first_tiles = trial % 2 == 0;
    std::map<std::pair<int, int>, int> dealt;
    for (int number = 0; number < schedule.lines * schedule.tiles(); ++number) {
      const Work work = schedule.work(sequences, number);
      ASSERT_LT(work.sequence.index, sequences.count);
      ASSERT_LT(work.first, schedule.tiles());
      ASSERT_EQ(work.first, (dealt[{work.sequence.index, work.head}]++));
    }
    EXPECT_EQ(std::ssize(dealt), schedule.lines);
  }
}

TEST_F(Tiling, EveryPackedTileHasASlotOfItsOwn) {
  constexpr int kTileRows = 8;
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<Sequence> packed;
    std::set<std::pair<int, int>> expected, found;
    int tokens = draw(0, 20);
    for (int index = 0, count = draw(1, 9); index < count; ++index) {
      packed.push_back({index, tokens, std::max(draw(-10, 30), 0)});
      tokens += packed.back().q_len;
      for (int row = 0; row < packed.back().q_len; row += kTileRows) expected.insert({index, row});
    }
    const SequenceTable sequences{static_cast<int>(packed.size()), {}, packed.data()};
    const auto slots = TileSlots::of(sequences.count, true, Axis::kQueries, tokens, kTileRows);
    for (int slot = 0; slot < slots.count; ++slot) {
      const auto [sequence, first] = slots.find(sequences, slot);
      if (first >= sequence.q_len) continue;
      EXPECT_EQ(slots.first_of(sequence) + first / kTileRows, slot);
      found.insert({sequence.index, first});
    }
    EXPECT_EQ(found, expected);
  }
}

TEST_F(Tiling, LongSequencesHaveSlotsThatDoNotCountTheShortOnes) {
  constexpr int kTileRows = 8, kLimit = 4;
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<Sequence> packed;
    std::set<std::pair<int, int>> expected, found;
    Sequence all{0, 0, draw(0, 9), 0, draw(0, 9)};
    for (int index = 0, count = draw(1, 30); index < count; ++index) {
      const int most = draw(0, 2) == 0 ? 30 : 5;
      const Sequence& next =
          packed.emplace_back(Sequence{index, all.q_len, draw(0, most), all.k_len, draw(0, most)});
      all.q_len += next.q_len, all.k_len += next.k_len;
      for (int row = 0; row < next.q_len && longer_side(next) > kLimit; row += kTileRows)
        expected.insert({index, row});
    }
    const SequenceTable sequences{static_cast<int>(packed.size()), all, packed.data(), kLimit};
    const auto slots = TileSlots::of_long(sequences, Axis::kQueries, kTileRows, kLimit);
    for (int slot = 0; slot < slots.count; ++slot) {
      const auto [sequence, first] = slots.find(sequences, slot);
      if (first < sequence.q_len) found.insert({sequence.index, first});
    }
    EXPECT_EQ(found, expected);
  }
}

TEST_F(Tiling, EachTileOfScoresIsATermOfOneTileOfTheBiasSums) {
  using Sums = BiasSums<128>;
  for (int trial = 0; trial < 300; ++trial) {
    const int batch = draw(1, 5), heads = draw(1, 4), q_len = draw(1, 300), k_len = draw(1, 200);
    AttentionProblem problem;
    problem.q.shape = {batch, q_len, heads, 8}, problem.k.shape = {batch, k_len, heads, 8};
    TensorView d_bias;
    d_bias.shape = {batch, heads, q_len, k_len};
    for (std::int64_t& extent : d_bias.shape) extent = draw(0, 1) == 0 ? 1 : extent;
    const Sums sums = Sums::of(problem, d_bias, draw(1, 100));

    std::set<std::array<int, 4>> terms;
    for (int number = 0; number < sums.tiles(); ++number) {
      const BiasTile tile = sums.tile(number);
      const std::array own{tile.sequence, tile.head, tile.first_query, tile.first_key};
      sums.for_each_term(tile, {batch, {0, 0, q_len, 0, k_len}}, {},
                         [&](const Sequence& sequence, int head, int query, int key, bool) {
                           const std::array term{sequence.index, head, query, key};
                           EXPECT_TRUE(terms.insert(term).second);
                           for (int axis = 0; axis < 4; ++axis)
                             EXPECT_EQ(own.at(axis),
                                       d_bias.shape.at(axis) == 1 ? 0 : term.at(axis));
                         });
    }
    EXPECT_EQ(std::ssize(terms),
              batch * heads * ceil_div(q_len, Sums::kQueries) * ceil_div(k_len, Sums::kKeys));
  }
}

TEST(Swizzle, FillsTheTileAndSpreadsEachColumnOverAllBanks) {
  using Layout = sm90::SwizzledLayout<16>;
  std::set<int> offsets;
  for (int column = 0; column < 128; ++column) {
    std::set<int> bank_groups;
    for (int row = 0; row < 16; ++row) {
      offsets.insert(Layout::offset(row, column));
      if (row >= 8) bank_groups.insert(Layout::offset(row, column) % 128 / 16);
    }
    EXPECT_EQ(bank_groups.size(), 8U);
  }
  EXPECT_EQ(offsets.size(), 16U * 128);
  EXPECT_EQ(*offsets.rbegin(), 16 * 128 * 2 - 2);
}

}  // namespace
}  // namespace attnkit::gpu
