// The indexer's kernels as host code sees them.
#pragma once

#include <functional>
#include <string>

#include "cuda/runtime/queue.h"
#include "cuda/top_keys/pass.h"

namespace attnkit::gpu {

/// Fills `out` pass by pass. `rank(pass)` launches the `tiles() * strips` blocks that write ranks.
void rank_and_select(const TopKeysProblem& problem, const TensorView& out, RankTiling tiling,
                     const std::function<void(const TopKeysPass&)>& rank, Queue& queue);

namespace general {
void top_keys(const TopKeysProblem& problem, const TensorView& out, Queue& queue);
}

namespace sm90 {
inline constexpr int kIndexerDim = 128, kMostIndexerHeads = 128;

void top_keys(const TopKeysProblem& problem, const TensorView& out, Queue& queue);
std::string describe_top_keys(const AttentionProblem& problem);
}  // namespace sm90

}  // namespace attnkit::gpu
