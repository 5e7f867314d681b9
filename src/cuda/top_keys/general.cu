// Ranks for any dtype, head count, head dimension and GPU. A block keeps 64 keys at a time, while
// the heads of its tokens pass by.
#include "cuda/portable/general/stream.cuh"
#include "cuda/top_keys/kernels.h"
#include "cuda/top_keys/ranks.cuh"

namespace attnkit::gpu::general {
namespace {

static_assert(kRankedKeys == kTileRows);

/// A block's tokens have about this many heads, which hide the wait for each new tile of keys.
constexpr int kBlockColumns = 2048;

struct Params {
  Operands operands;
  Matrix weights;
  int heads, padded_heads;
};

/// Its steps are tiles of columns, of which each token of a segment has `padded_heads`.
struct HeadRoute {
  static constexpr bool kConverts = false;

  struct Step {
    int first, columns;
    ATTNKIT_DEVICE bool exists() const { return first < columns; }
  };

  const Params& params;
  const RankSegment& segment;
  int first_key;

  ATTNKIT_DEVICE Step start() const { return {0, segment.tokens.size() * params.padded_heads}; }
  ATTNKIT_DEVICE Step after(Step step) const { return {step.first + kTileRows, step.columns}; }

  ATTNKIT_DEVICE Place kept_place(int /*product*/) const {
    return Place::of(segment.sequence, Axis::kKeys, first_key + lane_row(), 0);
  }
  ATTNKIT_DEVICE Place passing_place(Step step) const { return place_of(step.first + lane_row()); }

  ATTNKIT_DEVICE float weight_of(int column) const {
    const char* at = params.weights.row(place_of(column));
    return at != nullptr ? read_real<float>(at, params.weights.dtype, 0) : 0.0F;
  }

 private:
  ATTNKIT_DEVICE Place place_of(int column) const {
    const int token = column / params.padded_heads, head = column % params.padded_heads;
    if (token >= segment.tokens.size() || head >= params.heads) return {};
    return Place::of(segment.sequence, Axis::kQueries, segment.first_row + token, head);
  }
};

template <class Element>
ATTNKIT_DEVICE void rank_tile(const Params& params, const TopKeysPass& pass,
                              const RankSegment& segment, int first_key) {
  HeadRoute route{params, segment, first_key};
  ChunkStream<Element, HeadRoute> stream(params.operands, route, {});
  std::uint32_t* rank =
      pass.ranks + segment.tokens.begin * pass.pitch + first_key + warp_row() + HeadSum::own_key();
  HeadSum sum;
  int heads_summed = 0;
  for (auto step = route.start(); step.exists(); step = route.after(step)) {
    const int own_column = step.first + 2 * lane_index();
    const float2 weights{route.weight_of(own_column), route.weight_of(own_column + 1)};
    Scores products{};
    stream.add_product(products, 0);  // K Qᵀ
#pragma unroll
    for (int column = 0; column < kTileRows; column += kHeadsPerGroup) {
      const int holder = (column + thread_column()) / 2;
      sum.add(
          products, column,
          {__shfl_sync(kAllLanes, weights.x, holder), __shfl_sync(kAllLanes, weights.y, holder)});
      heads_summed += kHeadsPerGroup;
      if (heads_summed != params.padded_heads || step.first + column >= step.columns) continue;
      const std::uint32_t found = sum.rank();
      if (HeadSum::lane_writes()) *rank = found;
      rank += pass.pitch;
      sum = {};
      heads_summed = 0;
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    ranks_kernel(const __grid_constant__ Params params, const __grid_constant__ TopKeysPass pass) {
  for (int token = pass.tokens_of(blockIdx.x).begin;;) {
    const RankSegment segment = pass.segment_from(blockIdx.x, token);
    if (!segment.exists()) return;
    for (int tile = segment.key_tiles.begin; tile < segment.key_tiles.end; ++tile) {
      rank_tile<Element>(params, pass, segment, tile * kRankedKeys);
    }
    token = segment.tokens.end;
  }
}

}  // namespace

void top_keys(const TopKeysProblem& problem, const TensorView& out, Queue& queue) {
  const AttentionProblem& of = problem.attention;
  const Params params{{.kept = {Matrix::of(of.k)}, .passing = {Matrix::of(of.q)}},
                      Matrix::of(problem.weights),
                      of.heads(),
                      round_up(of.heads(), kHeadsPerGroup)};
  const auto rank = [&](const TopKeysPass& pass) {
    with_element(of.q.dtype, [&]<class Element>(Element) {
      queue.launch(ranks_kernel<Element>, grid_of(pass.tiles() * pass.strips), params, pass);
    });
  };
  const int tokens = clamp_to(kBlockColumns / params.padded_heads, 1, of.mean_q_len());
  rank_and_select(problem, out, {.tokens = tokens}, rank, queue);
}

}  // namespace attnkit::gpu::general
