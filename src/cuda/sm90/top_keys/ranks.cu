// The indexer's ranks on Hopper. A block keeps the heads of a few tokens in shared memory, as the
// columns of its products, while tiles of 64 keys pass by as the rows.
//
// The weights stay in registers beside the products, which leaves none for a producer warpgroup.
// The first warp starts the TMA loads between its own steps.
#include "cuda/sm90/tile/roles.cuh"
#include "cuda/sm90/tile/tma.cuh"
#include "cuda/sm90/top_keys/params.h"
#include "cuda/top_keys/ranks.cuh"

namespace attnkit::gpu::sm90 {
namespace {

template <class Element, int kHeads, bool kFewQueries>
class RankBlock {
 public:
  static constexpr RankTuning kTuning = rank_tuning(kHeads, kFewQueries);
  static constexpr int kGroups = kTuning.warpgroups, kThreads = kGroups * kThreadsPerGroup;
  static constexpr int kColumns = kTuning.columns, kTokens = kColumns / kHeads;
  static constexpr int kStages = kTuning.stages;
  /// A load then takes the stage of two steps ago, which every warp has left.
  static constexpr int kLoadsAhead = kStages - 2;

  struct Shared {
    SharedTile<Element, kColumns, kIndexerDim> queries[kGroups];
    SharedTile<Element, kRankedKeys, kIndexerDim> keys[kStages];
    const Element* query_rows[kGroups * kColumns];
    alignas(float2) float weights[kGroups * kColumns];
    Ring<kStages> ring;

    ATTNKIT_DEVICE void init() { ring.init(1, kGroups * kWarpsPerGroup); }
  };

  ATTNKIT_DEVICE RankBlock(const RankParams& params, Shared& shared)
      : params_(params),
        shared_(shared),
        loads_(shared.ring),
        stages_(shared.ring),
        tokens_(params.pass.tokens_of(blockIdx.x)),
        warp_(uniform(threadIdx.x / kWarpSize)) {}

  ATTNKIT_DEVICE void run() {
    RankSegment segment = params_.pass.segment_from(blockIdx.x, tokens_.begin);
    if (!segment.exists()) return;
    start_loading_queries();
    if (group() == 1) pass_turn();
    for (; segment.exists(); segment = params_.pass.segment_from(blockIdx.x, segment.tokens.end)) {
      rank(segment);
    }
    if (group() == 0) await_turn();
  }

 private:
  ATTNKIT_DEVICE int group() const { return kGroups == 1 ? 0 : warp_ / kWarpsPerGroup; }

  /// Ping-pong: the warpgroups issue products in turn, so that one's sums overlap the other's
  /// wgmma.
  ATTNKIT_DEVICE void await_turn() const {
    if constexpr (kGroups == 2) named_barrier_sync(group(), kThreads);
  }
  ATTNKIT_DEVICE void pass_turn() const {
    if constexpr (kGroups == 2) named_barrier_arrive(1 - group(), kThreads);
  }

  ATTNKIT_DEVICE void start_loading_queries() {
    for (int column = threadIdx.x; column < kGroups * kColumns; column += kThreads) {
      const int at = tokens_.begin + column / kHeads, head = column % kHeads;
      const Element* row = nullptr;
      float weight = 0.0F;
      if (at < tokens_.end && head < params_.heads) {
        const TopKeysPass::Place place = params_.pass.place_of(at);
        const auto offset_in = [&](const Rows& array) {
          return array.offset({place.batch}, Axis::kQueries, place.token, head);
        };
        row = static_cast<const Element*>(params_.q.data) + offset_in(params_.q);
        weight = read_real<float>(params_.weights.data, params_.weight_dtype,
                                  offset_in(params_.weights));
      }
      shared_.query_rows[column] = row;
      shared_.weights[column] = weight;
    }
    __syncthreads();
    constexpr int kPerChunk = sizeof(uint4) / sizeof(Element), kChunks = kIndexerDim / kPerChunk;
    const int depth = threadIdx.x % kChunks * kPerChunk;
#pragma unroll 4
    for (int column = threadIdx.x / kChunks; column < kGroups * kColumns;
         column += kThreads / kChunks) {
      const Element* row = shared_.query_rows[column];
      const bool copies = row != nullptr && depth < params_.q.columns;
      cp_async_or_zfill(&shared_.queries[column / kColumns].chunk(column % kColumns, depth),
                        copies ? row + depth : params_.q.data, copies);
    }
    cp_async_commit();
  }

  ATTNKIT_DEVICE void rank(const RankSegment& segment) {
    const int first_tile = uniform(segment.key_tiles.begin), end = uniform(segment.key_tiles.end);
    const TmaRows keys(params_.k, segment.sequence, Axis::kKeys, 0);
    const auto load = [&](int tile) {
      if (warp_ == 0 && tile < end) keys.load_next(loads_, shared_.keys, tile * kRankedKeys);
      __syncwarp();
    };
    for (int ahead = 0; ahead < kLoadsAhead; ++ahead) load(first_tile + ahead);
    cp_async_wait<0>();
    fence_proxy_async();
    __syncthreads();

    float2 weights[kColumns / kHeadsPerGroup];
#pragma unroll
    for (int at = 0; at < kColumns / kHeadsPerGroup; ++at) {
      weights[at] = reinterpret_cast<const float2&>(
          shared_.weights[group() * kColumns + at * kHeadsPerGroup + thread_column()]);
    }
    const int first_token = tokens_.begin + group() * kTokens;
    const Range own{uniform(max(segment.tokens.begin - first_token, 0)),
                    uniform(min(segment.tokens.end - first_token, kTokens))};
    std::uint32_t* ranks = params_.pass.ranks + first_token * params_.pass.pitch +
                           warp_ % kWarpsPerGroup * kRowsPerWarp + HeadSum::own_key();

    for (int tile = first_tile; tile < end; ++tile) {
      load(tile + kLoadsAhead);
      const int stage = stages_.acquire();
      await_turn();
      if (own.size() == 0) {
        pass_turn();
        stages_.release();
        continue;
      }
      Accumulator<kColumns> products;
      wgmma(products, shared_.keys[stage].rows(), shared_.queries[group()].rows());  // K Qᵀ
      pass_turn();
      wgmma_wait<0>(products);
      stages_.release();
      std::uint32_t found[kTokens];
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        HeadSum sum;
#pragma unroll
        for (int column = token * kHeads; column < (token + 1) * kHeads; column += kHeadsPerGroup) {
          sum.add(products, column, weights[column / kHeadsPerGroup]);
        }
        found[token] = sum.rank();
      }
      std::uint32_t* to = ranks + tile * kRankedKeys;
#pragma unroll
      for (int token = 0; token < kTokens; ++token, to += params_.pass.pitch) {
        if (own.contains(token) && HeadSum::lane_writes()) *to = found[token];
      }
    }
  }

  const RankParams& params_;
  Shared& shared_;
  RingWriter<kStages> loads_;
  RingReader<kStages> stages_;
  Range tokens_;
  int warp_;
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kTuning.blocks_per_multiprocessor)
    ranks_kernel(const __grid_constant__ RankParams params) {
  Block(params, initialised_shared_memory<typename Block::Shared>()).run();
}

template <class Element>
void launch_for(const RankParams& params, Queue& queue) {
  with_constant<8, 16, 32, 64, kMostIndexerHeads>(params.padded_heads, [&](auto heads) {
    with_constant<false, true>(params.few_queries, [&](auto few_queries) {
      using Block = RankBlock<Element, decltype(heads)::value, few_queries()>;
      constexpr int kBytes = sizeof(typename Block::Shared);
      static_assert(kBytes * Block::kTuning.blocks_per_multiprocessor <= kMostSharedBytes);
      queue.launch(ranks_kernel<Block>,
                   {params.pass.tiles() * params.pass.strips, Block::kThreads, kBytes}, params);
    });
  });
}

}  // namespace

void launch_ranks(const RankParams& params, DType dtype, Queue& queue) {
  (dtype == DType::kFloat16 ? launch_for<__half> : launch_for<__nv_bfloat16>)(params, queue);
}

}  // namespace attnkit::gpu::sm90
