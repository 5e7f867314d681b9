// The indexer's passes, on the host.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "cuda/top_keys/pass.h"

namespace attnkit::gpu {
namespace {

/// How many blocks rank each tile of keys, for each token of the pass.
std::vector<std::vector<int>> visits_in(const TopKeysPass& pass) {
  std::vector visits(pass.tokens, std::vector(pass.pitch / kRankedKeys, 0));
  for (int block = 0; block < pass.tiles() * pass.strips; ++block) {
    for (RankSegment own = pass.segment_from(block, pass.tokens_of(block).begin); own.exists();
         own = pass.segment_from(block, own.tokens.end)) {
      EXPECT_LT((own.key_tiles.end - 1) * kRankedKeys, own.sequence.k_len);
      EXPECT_LE(own.first_row + own.tokens.size(), own.sequence.q_len);
      EXPECT_EQ(own.sequence.q_begin + own.first_row, pass.place_of(own.tokens.begin).token);
      for (int at = own.tokens.begin; at < own.tokens.end; ++at) {
        for (int tile = own.key_tiles.begin; tile < own.key_tiles.end; ++tile) {
          ++visits.at(at).at(tile);
        }
      }
    }
  }
  return visits;
}

TEST(TopKeysPass, RanksEachKeyOfAChoiceOnce) {
  std::mt19937 random(7);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 500; ++trial) {
    const bool packed = trial % 2 == 0, causal = trial % 3 != 0;
    const int sequences = 1 + below(6), q_len = 1 + below(20), k_len = below(900);
    std::vector of_q{packed ? below(3) : 0}, of_k{below(3)};
    std::vector<int> seen(of_q[0], 0);
    for (int index = 0; index < sequences; ++index) {
      const int rows = packed ? below(q_len) : q_len, keys = packed ? below(k_len + 1) : k_len;
      for (int row = 0; row < rows; ++row) {
        seen.push_back(causal ? max_of(keys - rows + row + 1, 0) : keys);
      }
      of_q.push_back(of_q.back() + rows);
      of_k.push_back(of_k.back() + keys);
    }
    if (packed) seen.resize(seen.size() + 1 + below(3), 0);

    const auto tokens = static_cast<int>(seen.size());
    TopKeysPass pass;
    pass.sequences.count = sequences;
    pass.sequences.q_tokens = packed ? tokens : q_len;
    pass.sequences.k_tokens = packed ? of_k.back() : k_len;
    if (packed) {
      pass.sequences.q_offsets = {of_q.data(), DType::kInt32, 1};
      pass.sequences.k_offsets = {of_k.data(), DType::kInt32, 1};
    }
    if (causal) pass.band.high = 0;
    pass.count = 1 + below(200);
    pass.first_token = below(tokens);
    pass.tokens = 1 + below(tokens - pass.first_token);
    pass.tiling = {1 + below(8), 1 + below(4)};
    pass.strips = strips_for(pass, 1 + below(8));
    pass.pitch = round_up(pass.sequences.k_tokens, kRankedKeys);

    const auto visits = visits_in(pass);
    for (int at = 0; at < pass.tokens; ++at) {
      const int keys = seen[pass.first_token + at];
      ASSERT_EQ(pass.keys_of(at), keys);
      for (int tile = 0; keys > pass.count && tile * kRankedKeys < keys; ++tile) {
        ASSERT_EQ(visits[at][tile], 1) << "trial " << trial;
      }
    }
  }
}

TEST(TopKeysPass, MemoryAndPassesAreLinearInPackedTokens) {
  for (const std::int64_t tokens : {100'000, 1'000'000, 100'000'000}) {
    AttentionProblem problem;
    problem.q.shape[1] = problem.k.shape[1] = tokens;
    problem.packing.emplace();
    EXPECT_GE(tokens_per_pass(problem), 1000);
    EXPECT_LE(tokens_per_pass(problem), 1024);
  }
}

}  // namespace
}  // namespace attnkit::gpu
