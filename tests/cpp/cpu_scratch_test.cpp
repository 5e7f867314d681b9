#include "cpu/scratch.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <set>
#include <thread>
#include <vector>

namespace attnkit::cpu {
namespace {

TEST(SpareMemory, LendsABlockOnceAndOnlyAtItsSize) {
  SpareMemory spare(1000);
  void* first = spare.take(100);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(first) % SpareMemory::kAlignment, 0);
  spare.give_back(first, 100);
  void *larger = spare.take(101), *again = spare.take(100), *another = spare.take(100);
  EXPECT_EQ(again, first);
  EXPECT_EQ((std::set{larger, again, another}).size(), 3);
  EXPECT_EQ(spare.bytes(), 0);
  spare.give_back(larger, 101);
  spare.give_back(again, 100);
  spare.give_back(another, 100);
  EXPECT_EQ(spare.bytes(), 301);
}

TEST(SpareMemory, DropsTheOldestBlocksToStayWithinItsLimits) {
  SpareMemory spare(5000);
  for (const std::size_t bytes : {2000, 2100, 2200, 5001})
    spare.give_back(spare.take(bytes), bytes);
  EXPECT_EQ(spare.bytes(), 2100 + 2200);

  std::vector<void*> small(3000);
  std::generate(small.begin(), small.end(), [&] { return spare.take(1); });
  for (void* memory : small) spare.give_back(memory, 1);
  EXPECT_EQ(spare.bytes(), 1024);
}

TEST(SpareMemory, KeepsNothingWhenTurnedOff) {
  SpareMemory spare(1000);
  spare.give_back(spare.take(100), 100);
  setenv("ATTNKIT_KEEP_SCRATCH", "0", 1);
  spare.give_back(spare.take(200), 200);
  unsetenv("ATTNKIT_KEEP_SCRATCH");
  EXPECT_EQ(spare.bytes(), 0);
}

TEST(Scratch, IsNeverSharedBetweenThreads) {
  static constexpr int kCount = 500;
  const auto churn = [](int mark) {
    for (int round = 0; round < 2000; ++round) {
      const Buffer<int> buffer = allocate<int>(kCount);
      std::fill_n(buffer.get(), kCount, mark);
      std::this_thread::yield();
      ASSERT_EQ(std::count(buffer.get(), buffer.get() + kCount, mark), kCount);
    }
  };
  const std::jthread first(churn, 1), second(churn, 2), third(churn, 3);
}

TEST(Scratch, RefusesASizeThatOverflows) {
  EXPECT_THROW(allocate<double>(std::numeric_limits<std::int64_t>::max()), std::bad_alloc);
}

}  // namespace
}  // namespace attnkit::cpu
