// The decode schedule, run on the host: every key tile is taken once and every part is merged.
#include "cuda/decode/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

namespace attnkit::gpu {
namespace {

using UnitName = std::tuple<int, int, int>;

UnitName name_of(const Unit& unit) { return {unit.sequence.index, unit.kv_head, unit.first_row}; }

struct Dealt {
  std::map<UnitName, std::vector<Segment>> segments;
  std::map<int, UnitParts> records;
  int most_tiles = 0, all_tiles = 0;
};

Dealt deal(const DecodeSchedule& schedule) {
  std::vector<std::int64_t> starts{0};
  for (int index = 0; index < schedule.queries.count; ++index) {
    starts.push_back(starts.back() + schedule.length_of(schedule.stretch(index)));
  }
  Dealt dealt;
  for (int block = 0; block < schedule.blocks(); ++block) {
    DecodeSchedule::Share share{schedule.quota_for(starts.back())};
    while (share.first_sequence < schedule.queries.count &&
           starts[share.first_sequence + 1] <= block / schedule.team_size * share.quota) {
      share.sequence_start = starts[++share.first_sequence];
    }
    int tiles = 0;
    const auto take = [&](const Segment& segment) {
      dealt.segments[name_of(segment.parts.unit)].push_back(segment);
      tiles += segment.tiles.size();
      if (const int record = schedule.record_of(segment); record >= 0) {
        EXPECT_LT(record, schedule.records());
        EXPECT_TRUE(dealt.records.emplace(record, segment.parts).second);
      }
    };
    schedule.is_plain() ? schedule.for_each_segment<true>(block, share, take)
                        : schedule.for_each_segment(block, share, take);
    dealt.most_tiles = std::max(dealt.most_tiles, tiles);
    dealt.all_tiles += tiles;
  }
  return dealt;
}

class Decoding : public testing::Test {
 protected:
  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  DecodeSchedule schedule_for(const std::vector<std::pair<int, int>>& lengths, int kv_heads,
                              int group, int blocks) {
    queries_.clear();
    keys_.clear();
    for (const auto& [q_len, k_len] : lengths) {
      queries_.push_back({static_cast<int>(queries_.size()), 0, q_len});
      keys_.push_back(k_len);
    }
    DecodeSchedule schedule;
    schedule.queries = {static_cast<int>(lengths.size()), {}, queries_.data()};
    schedule.cache.lengths = {keys_.data(), DType::kInt32, 1};
    schedule.cache.max_k_len = 1 << 20;
    schedule.band.high = 0;
    schedule.kv_heads = kv_heads;
    schedule.group = group;
    schedule.form_teams(blocks);
    return schedule;
  }

  static void expect_whole(const DecodeSchedule& schedule, const Dealt& dealt, const Unit& unit,
                           std::set<int>& slots) {
    const auto found = dealt.segments.find(name_of(unit));
    ASSERT_NE(found, dealt.segments.end());
    const std::vector<Segment>& segments = found->second;
    std::multiset<int> taken;
    for (int part = 0; part < std::ssize(segments); ++part) {
      const Segment& segment = segments[part];
      ASSERT_EQ(segment.part, part);
      ASSERT_EQ(segment.parts.count, std::ssize(segments));
      for (int tile = segment.tiles.begin; tile < segment.tiles.end; ++tile) taken.insert(tile);
      if (segments.size() == 1) continue;
      EXPECT_EQ(segment.parts.slot(part), segments[0].parts.slot(part));
      EXPECT_LT(segment.parts.slot(part), schedule.slots());
      EXPECT_TRUE(slots.insert(segment.parts.slot(part)).second);
      const UnitParts& record = dealt.records.at(schedule.record_of_slot(segment.parts.slot(part)));
      EXPECT_EQ(name_of(record.unit), name_of(unit));
      EXPECT_EQ(record.part_in(segment.parts.slot(part)), part);
    }
    const auto merges = std::ranges::count_if(dealt.records, [&](const auto& record) {
      return name_of(record.second.unit) == name_of(unit) && record.second.count > 1;
    });
    EXPECT_EQ(merges, segments.size() == 1       ? 0
                      : schedule.fixed_parts > 0 ? 1
                                                 : std::ssize(segments));

    std::set<int> needed;
    const int rows = unit.sequence.q_len * schedule.group;
    for (int row = unit.first_row; row < std::min(unit.first_row + kUnitRows, rows); ++row) {
      const Range keys = schedule.band.keys_of(unit.sequence, row / schedule.group);
      for (int key = keys.begin; key < keys.end; key = (key / kDecodeKeys + 1) * kDecodeKeys) {
        needed.insert(key / kDecodeKeys);
      }
    }
    EXPECT_EQ(taken, std::multiset<int>(needed.begin(), needed.end()));
  }

 private:
  std::mt19937 random_{1};
  std::vector<Sequence> queries_;
  std::vector<int> keys_;
};

TEST_F(Decoding, TakesEveryVisibleTileOnceAndMergesEveryCutUnit) {
  for (int trial = 0; trial < 400 && !HasFailure(); ++trial) {
    std::vector<std::pair<int, int>> lengths(draw(1, 6));
    for (auto& [q_len, k_len] : lengths) {
      q_len = draw(0, 3) == 0 ? draw(0, 150) : draw(0, 4);
      k_len = draw(0, 1) == 0 ? draw(0, 200) : draw(0, 20000);
    }
    DecodeSchedule schedule = schedule_for(lengths, draw(1, 6), draw(1, 7), draw(1, 100));
    if (draw(0, 2) == 0) schedule.band = {-draw(-3, 500), draw(0, 1) * draw(0, 70)};
    if (trial % 2 == 0) schedule.fixed_parts = DecodeSchedule::kMaxFixedParts;
    if (trial % 4 == 1) {
      schedule.queries = {schedule.queries.count, {.q_len = draw(0, 4)}};
      ASSERT_TRUE(schedule.is_plain());
    }

    const Dealt dealt = deal(schedule);
    if (schedule.fixed_parts > 0) {
      EXPECT_EQ(std::ssize(dealt.records), schedule.records());
    }
    std::set<int> slots;
    for (int index = 0; index < schedule.queries.count; ++index) {
      const Sequence sequence = schedule.stretch(index).sequence;
      for (int kv_head = 0; kv_head < schedule.kv_heads; ++kv_head) {
        for (int row = 0; row < sequence.q_len * schedule.group; row += kUnitRows) {
          expect_whole(schedule, dealt, {sequence, kv_head, row}, slots);
        }
      }
    }
  }
}

TEST_F(Decoding, DividesAsAnIntDoes) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (int trial = 0; trial < 20'000; ++trial) {
    const int value = draw(1, kLargest >> draw(0, 30)),
              multiple = draw(1, kLargest / value) * value;
    for (const int dividend : {0, multiple - 1, multiple, draw(0, kLargest), kLargest}) {
      ASSERT_EQ(dividend / Divisor(value), dividend / value);
      ASSERT_EQ(dividend % Divisor(value), dividend % value);
    }
  }
}

TEST_F(Decoding, SharesRaggedLengthsEvenly) {
  const DecodeSchedule schedule = schedule_for({{1, 100}, {1, 100'000}, {1, 7000}}, 8, 4, 264);
  const Dealt dealt = deal(schedule);
  EXPECT_LE(dealt.most_tiles, dealt.all_tiles / 264 + 2);
}

TEST_F(Decoding, LeavesTheUnitsOfALargeEvenBatchWhole) {
  const DecodeSchedule schedule = schedule_for(std::vector(128, std::pair{1, 4096}), 2, 64, 132);
  const Dealt dealt = deal(schedule);
  EXPECT_TRUE(dealt.records.empty());
  EXPECT_EQ(dealt.most_tiles, 2 * 4096 / kDecodeKeys);
}

TEST_F(Decoding, KeepsEachBlockOfASmallEvenBatchWithinOneUnit) {
  for (const int keys : {7777, 32'768, 33'000}) {
    const DecodeSchedule schedule = schedule_for(std::vector(8, std::pair{1, keys}), 1, 16, 132);
    const Dealt dealt = deal(schedule);
    EXPECT_EQ(dealt.most_tiles, ceil_div(keys, 16 * kDecodeKeys));
    for (const auto& [unit, segments] : dealt.segments) {
      EXPECT_EQ(segments.front().tiles.size(), dealt.most_tiles);
      EXPECT_LE(segments.size(), 16);
    }
  }
}

TEST_F(Decoding, CutsASequenceAlikeInAnyBatchWhenInvariant) {
  const auto cuts = [&](const std::vector<std::pair<int, int>>& lengths) {
    DecodeSchedule schedule = schedule_for(lengths, 2, 4, 264);
    schedule.fixed_parts = DecodeSchedule::kMaxFixedParts;
    Dealt dealt = deal(schedule);
    std::vector<int> ends;
    for (const Segment& segment : dealt.segments[{schedule.queries.count - 1, 1, 0}]) {
      ends.push_back(segment.tiles.end);
    }
    return ends;
  };
  EXPECT_EQ(cuts({{1, 3000}}), (std::vector{16, 32, 47}));
  EXPECT_EQ(cuts({{1, 77'777}, {200, 900}, {1, 3000}}), (std::vector{16, 32, 47}));
}

}  // namespace
}  // namespace attnkit::gpu
