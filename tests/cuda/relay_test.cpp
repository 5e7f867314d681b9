// The relay's legs, run on the host.
#include "cuda/schedule/relay.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <random>
#include <vector>

#include "cuda/decode/schedule.h"

namespace attnkit::gpu {
namespace {

/// When the last block ends, if each takes the multiprocessor that is free first.
int end_of(const Relay& relay, int steps, int multiprocessors) {
  std::priority_queue free_at(std::greater{}, std::vector(multiprocessors, 0));
  std::vector<int> ends(relay.runs), done(relay.runs);
  for (int block = 0; block < relay.blocks(); ++block) {
    const Leg leg = relay.leg_of(block);
    const Range own = relay.steps_of(leg, steps);
    EXPECT_EQ(own.begin, done[leg.run]);
    done[leg.run] = own.end;
    ends[leg.run] = std::max(free_at.top(), ends[leg.run]) + own.size();
    free_at.pop();
    free_at.push(ends[leg.run]);
  }
  EXPECT_EQ(done, std::vector(relay.runs, steps));
  return std::ranges::max(ends);
}

TEST(Relay, AnyNumberOfMultiprocessorsEndTogether) {
  constexpr int kSteps = 128;
  for (const int multiprocessors : {132, 124, 116}) {
    for (const int runs : {128, 133, 160, 240, 256, 300, 1000}) {
      const double even = std::max(1.0 * runs / multiprocessors, 1.0) * kSteps;
      EXPECT_LE(end_of({runs, std::min(runs, 132)}, kSteps, multiprocessors), 1.12 * even)
          << runs << " runs on " << multiprocessors;
    }
  }
}

TEST(Relay, RunsOfHardlyAnyStepsAreStillDoneOnce) {
  for (const int steps : {0, 1, 2}) EXPECT_LE(end_of({140, 132}, steps, 132), 2 * steps);
}

TEST(Relay, TheLegsOfAShareTakeEachTileOnce) {
  std::mt19937 random(1);
  const Relay relay{132, 132};
  for (int run = 0; run < relay.runs; ++run) {
    std::vector<int> sizes(6);
    std::ranges::generate(sizes, [&] { return std::uniform_int_distribution(0, 9)(random); });
    const int quota = std::reduce(sizes.begin(), sizes.end(), 6);
    LegOfShare first(relay, relay.leg_of(run), quota);
    LegOfShare second(relay, relay.leg_of(relay.cut_runs + run), quota);
    int batons = 0;
    for (const int size : sizes) {
      Segment begun{.tiles = {7, 7 + size}}, ended = begun;
      const bool begins = first.takes(begun), ends = second.takes(ended);
      ASSERT_TRUE(begins || ends);
      EXPECT_EQ((begins ? begun : ended).tiles.begin, 7);
      EXPECT_EQ((ends ? ended : begun).tiles.end, 7 + size);
      EXPECT_FALSE(begun.takes_baton || ended.passes_baton);
      EXPECT_EQ(begun.passes_baton, begins && ends);
      EXPECT_EQ(ended.takes_baton, begins && ends);
      if (!begun.passes_baton) continue;
      ++batons;
      EXPECT_EQ(begun.tiles.end, ended.tiles.begin);
      EXPECT_GT(std::min(begun.tiles.size(), ended.tiles.size()), 0);
    }
    EXPECT_LE(batons, 1);
  }
}

}  // namespace
}  // namespace attnkit::gpu
