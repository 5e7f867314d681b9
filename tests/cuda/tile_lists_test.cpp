// Run-length coded lists of tiles, on the host.
#include "cuda/schedule/tile_lists.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace attnkit::gpu {
namespace {

constexpr int kWords = 40;

/// Runs of equal words, with gaps between some.
std::vector<Coverage> random_words(std::mt19937& random) {
  std::vector<Coverage> words(kWords);
  for (int word = 0; word < kWords; ++word) {
    const auto any = static_cast<std::uint32_t>(random()),
               all = any & static_cast<std::uint32_t>(random());
    const auto choice = random() % 3;
    if (choice == 0) words[word] = {any, all};
    if (choice == 1 && word > 0) words[word] = words[word - 1];
  }
  return words;
}

std::vector<Coverage> stored_and_read(const std::vector<Coverage>& words, int capacity) {
  std::vector<TileRun> runs(capacity);
  int size = -1;
  const TileLists lists{.runs = runs.data(), .sizes = &size, .slots = {}, .capacity = capacity};
  TileListWriter writer(lists, 0, kWords * kKeysPerCoverage - 5);
  for (int word = 0; word < kWords; ++word) writer.append(word, words[word]);
  writer.close();
  EXPECT_LE(size, capacity);
  std::vector<Coverage> read(kWords);
  for (int word = 0; word < kWords; ++word) read[word] = lists[0].at(word);
  return read;
}

TEST(TileLists, HoldWhatWasWrittenIfThereIsRoom) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const std::vector<Coverage> words = random_words(random), read = stored_and_read(words, kWords);
    for (int word = 0; word < kWords; ++word) {
      ASSERT_EQ(read[word].any, words[word].any);
      ASSERT_EQ(read[word].all, words[word].all);
    }
  }
}

TEST(TileLists, LoseNoTileAndCallNoneFullWronglyIfThereIsNot) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 200; ++trial) {
    const std::vector<Coverage> words = random_words(random), read = stored_and_read(words, 4);
    for (int word = 0; word < kWords; ++word) {
      ASSERT_EQ(words[word].any & ~read[word].any, 0U);
      ASSERT_EQ(read[word].all & ~words[word].all, 0U);
    }
    ASSERT_EQ(read.back().any, words.back().any);
  }
}

}  // namespace
}  // namespace attnkit::gpu
