// The prefill schedule, run on the host: every tile is taken once, and the blocks end together.
#include "cuda/decode/prefill_schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <queue>
#include <random>
#include <set>
#include <vector>

namespace attnkit::gpu {
namespace {

constexpr int kBlocks = 132, kKeys = 128;

class Prefill : public testing::Test {
 protected:
  Prefill() {
    call_.band.high = 0;
    schedule_.blocks = kBlocks;
    schedule_.keys = kKeys;
    schedule_.unit_rows = 128;
    schedule_.slots = PrefillSchedule::kSlotsPerBlock * kBlocks;
  }

  void set_heads(int kv_heads, int group) { call_.kv_heads = kv_heads, call_.group = group; }
  void set_unit_rows(int rows) { schedule_.unit_rows = rows; }
  void set_band(Band band) { call_.band = band; }

  /// What the planning kernel picks for `count` such sequences.
  [[nodiscard]] int parts_of(const Sequence& sequence, int count) const {
    const PrefillSchedule::Demand demand = schedule_.demand_of(call_, sequence);
    const auto load_under = [&](int limit) {
      PrefillSchedule::Load load;
      PrefillSchedule::add(load, demand, count * call_.kv_heads, limit);
      return load;
    };
    std::multimap<float, int> limits;
    for (int candidate = 0; candidate < PrefillSchedule::kCandidates; ++candidate) {
      const int limit = schedule_.limit_of(candidate, demand.longest, load_under(kMaxLength).cost);
      limits.emplace(schedule_.duration(load_under(limit), limit), limit);
    }
    EXPECT_LE(load_under(limits.begin()->second).slots, schedule_.slots);
    return demand.parts(limits.begin()->second);
  }

  [[nodiscard]] std::vector<Segment> segments_of(const Sequence& sequence, int parts) const {
    const PrefillSchedule::Entry entry{sequence, 1000, parts, 7};
    std::vector<Segment> segments(schedule_.demand_of(call_, sequence).row_tiles * call_.kv_heads *
                                  static_cast<std::size_t>(parts));
    for (int number = entry.first_number; Segment & segment : segments) {
      segment = schedule_.segment_of(call_, entry, number++);
      segment.tiles = PrefillSchedule::cut(segment, segment.tiles);
    }
    return segments;
  }

  /// The share of the blocks' time that goes into steps, if each part costs one more.
  [[nodiscard]] double efficiency(const Sequence& sequence, int count) const {
    std::priority_queue<int, std::vector<int>, std::greater<>> ends({}, std::vector(kBlocks, 0));
    int steps = 0, last_end = 0;
    for (int copy = 0; copy < count; ++copy) {
      for (const Segment& segment : segments_of(sequence, parts_of(sequence, count))) {
        const int end = ends.top() + segment.tiles.size() + 1;
        ends.pop();
        ends.push(end);
        steps += segment.tiles.size();
        last_end = std::max(last_end, end);
      }
    }
    return static_cast<double>(steps) / (last_end * kBlocks);
  }

  void expect_whole(const Sequence& sequence, int parts) const {
    std::map<std::pair<int, int>, std::multiset<int>> taken;
    std::set<int> slots;
    const std::vector<Segment> segments = segments_of(sequence, parts);
    for (const Segment& segment : segments) {
      auto& tiles = taken[{segment.parts.unit.kv_head, segment.parts.unit.first_row}];
      for (int tile = segment.tiles.begin; tile < segment.tiles.end; ++tile) tiles.insert(tile);
      slots.insert(segment.parts.slot(segment.part));
      EXPECT_EQ(segment.parts.part_in(segment.parts.slot(segment.part)), segment.part);
    }
    EXPECT_EQ(slots.size(), segments.size());
    EXPECT_EQ(*slots.rbegin() - *slots.begin() + 1, std::ssize(segments));

    std::map<int, std::set<int>> needed;
    for (int row = 0; row < sequence.q_len * call_.group; ++row) {
      auto& tiles = needed[row / schedule_.unit_rows * schedule_.unit_rows];
      const Range keys = call_.band.keys_of(sequence, row / call_.group);
      for (int key = keys.begin; key < keys.end; key = (key / kKeys + 1) * kKeys) {
        tiles.insert(key / kKeys);
      }
    }
    EXPECT_EQ(taken.size(), needed.size() * call_.kv_heads);
    for (const auto& [unit, tiles] : taken) {
      EXPECT_TRUE(std::ranges::equal(tiles, needed.at(unit.second)));
    }
  }

 private:
  DecodeSchedule call_;
  PrefillSchedule schedule_;
};

TEST_F(Prefill, TakesEveryVisibleTileOnceAndGivesEveryPartASlot) {
  std::mt19937 random(1);
  const auto draw = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  for (int trial = 0; trial < 200 && !HasFailure(); ++trial) {
    set_unit_rows(64 * draw(2, 3));
    set_heads(draw(1, 9), draw(1, 7));
    set_band(trial % 3 == 0 ? Band{-draw(0, 500), draw(0, 70)} : Band{.high = 0});
    expect_whole({.q_len = draw(1, trial % 2 == 0 ? 5 : 1500), .k_len = draw(0, 4000)}, draw(1, 5));
  }
}

TEST_F(Prefill, CutsKeysOnlyWhereTilesAreFew) {
  set_heads(8, 4);
  EXPECT_EQ(parts_of({.q_len = 8192, .k_len = 8192}, 1), 1);
  EXPECT_EQ(parts_of({.q_len = 256, .k_len = 4096}, 8), 1);
  EXPECT_EQ(parts_of({.q_len = 256, .k_len = 65'536}, 1), 2);
  EXPECT_EQ(parts_of({.q_len = 20, .k_len = 65'536}, 1), 16);
}

TEST_F(Prefill, KeepsTheBlocksBusy) {
  set_heads(8, 4);
  EXPECT_GT(efficiency({.q_len = 8192, .k_len = 8192}, 1), 0.95);
  for (const int q_len : {17, 100, 256, 400, 530, 700, 1100, 2048}) {
    EXPECT_GT(efficiency({.q_len = q_len, .k_len = 50'000}, 1), 0.7) << q_len;
  }
}

}  // namespace
}  // namespace attnkit::gpu
