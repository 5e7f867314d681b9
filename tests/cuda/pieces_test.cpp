// How the GPU's scans cut sequences, and number their cuts and snapshots.
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <vector>

#include "cuda/linear/kernels.h"

namespace attnkit::gpu::linear {
namespace {

constexpr int kHeads = 2;

/// Calls `check` on batches and on packings with gaps and empty sequences, under several spacings.
template <class Check>
void for_random_pieces(Check check) {
  std::mt19937 random(7);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int trial = 0; trial < 400; ++trial) {
    const auto length = [&] { return below(3) == 0 ? 64 * below(9) : below(700); };
    std::vector<Sequence> packed;
    SequenceTable sequences{.count = 1 + below(6), .extent = {}};
    int tokens = below(100);
    for (int index = 0; index < sequences.count; ++index) {
      packed.push_back({.index = index, .q_begin = tokens, .q_len = length()});
      tokens += packed.back().q_len;
    }
    sequences.packed = trial % 2 == 0 ? packed.data() : nullptr;
    sequences.extent.q_len = trial % 2 == 0 ? tokens + below(200) : length();
    SCOPED_TRACE(trial);
    check(Pieces{sequences, Cuts::of(sequences, kChunkTokens << below(3)), kHeads});
  }
}

TEST(Pieces, CoverEachTokenOnce) {
  for_random_pieces([](const Pieces& pieces) {
    std::map<std::pair<int, int>, std::map<int, int>> ends;
    for (int number = 0; number < pieces.count(); ++number) {
      const Piece piece = pieces[number];
      if (!piece.exists) continue;
      auto& line = ends[{piece.sequence.index, piece.head}];
      ASSERT_TRUE(line.emplace(piece.tokens.begin, piece.tokens.end).second);
    }
    ASSERT_EQ(std::ssize(ends), pieces.sequences.count * kHeads);
    for (const auto& [line, runs] : ends) {
      int reached = 0;
      for (const auto [begin, end] : runs) ASSERT_EQ(std::exchange(reached, end), begin);
      ASSERT_EQ(reached, pieces.sequences[line.first].q_len);
    }
  });
}

TEST(Pieces, EachSummaryLeavesByTheCutOfItsOwnNumber) {
  for_random_pieces([](const Pieces& pieces) {
    for (const bool reverse : {false, true}) {
      const ScanPlan plan{.pieces = pieces, .rule = {}, .reverse = reverse, .summarises = true};
      for (int block = 0; block < plan.blocks(); ++block) {
        const Piece piece = plan.piece_of(block);
        if (!piece.exists) continue;
        ASSERT_FALSE(piece.comes_last(reverse));
        ASSERT_EQ(plan.cut_of(piece, reverse) * kHeads + piece.head, block);
      }
    }
  });
}

TEST(Pieces, SpansFindTheSnapshotsThatScansLeft) {
  for_random_pieces([](const Pieces& spans) {
    const Snapshots snapshots{.data = const_cast<Pieces*>(&spans),  // NOLINT: any address will do
                              .cuts = spans.cuts,
                              .of_first_states = true};
    for (const bool reverse : {false, true}) {
      std::set<int> used;
      for (int number = 0; number < spans.count(); number += kHeads) {
        const Piece span = spans[number];
        if (!span.exists || span.tokens.size() == 0) continue;
        const int index = snapshots.entering(span.sequence, span.tokens, reverse);
        ASSERT_TRUE((Range{0, spans.cuts.count + spans.sequences.count}.contains(index)));
        ASSERT_TRUE(used.insert(index).second);
        for (int first = span.tokens.begin; first < span.tokens.end; first += kChunkTokens) {
          const Range chunk{first, first + kChunkTokens};
          const bool enters = reverse ? chunk.end >= span.tokens.end : first == span.tokens.begin;
          ASSERT_EQ(snapshots.due(span.sequence, chunk, reverse), enters ? index : -1);
        }
      }
    }
  });
}

TEST(Pieces, AreCutOnlyWhereThatIsFaster) {
  const auto pieces = [](int batch, int heads, int transition_blocks, int scans = 1) {
    const SequenceTable sequences{.count = batch, .extent = {.q_len = 32768}};
    return ceil_div(32768, piece_length(sequences, heads, 132, 1, transition_blocks, scans));
  };
  EXPECT_EQ(pieces(8, 32, 1), 1);
  EXPECT_EQ(pieces(2, 32, 1), 1);
  EXPECT_EQ(pieces(1, 32, 1), 3);
  EXPECT_EQ(pieces(1, 32, 1, 2), 1);
  EXPECT_EQ(pieces(1, 8, 0), 16);
  // A second wave of summaries, but not for short pieces.
  EXPECT_EQ(pieces(1, 16, 1), 8);
  EXPECT_EQ(pieces(1, 8, 1), 9);
}

}  // namespace
}  // namespace attnkit::gpu::linear
