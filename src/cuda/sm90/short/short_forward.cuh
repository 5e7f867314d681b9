// The forward over few keys, which all lie in shared memory. A team of threads takes a tile of
// queries at a time: a warp 16 of them, or a warpgroup 64.
#pragma once

#include "cuda/sm90/short/slab.cuh"
#include "cuda/softmax/epilogue.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, int kDim, int kRows, Features kFeatures>
struct ShortForward {
  using Tile = SharedTile<Element, kRows, kDim>;
  using Queries = RegisterOperand<Element, kDim>;

  static constexpr int kTeamWarps = kRows / kSlabRows;
  /// With half the keys in a step, the registers of a narrower head suffice.
  static constexpr bool kSqueezes = kDim == 96 && kTeamWarps > 1 && kFeatures == Features::kPlain;
  static constexpr int kBlocks = short_blocks(kSqueezes ? 64 : kDim);
  /// Keys of one step, while so many are left.
  static constexpr int kStepKeys = kSqueezes ? 32 : 64;

  const ShortForwardParams& params;
  Work work;
  int warp = uniform(threadIdx.x / kWarpSize);
  Tile* k = &shared_memory<Tile>();
  Tile* v = k + params.shape.key_tiles;
  Tile* q = v + params.shape.key_tiles;

  static int shared_bytes(const ShortShape& shape) {
    return (2 * shape.key_tiles + shape.query_tiles) * sizeof(Tile) +
           kMostShortWarps * sizeof(Mbarrier);
  }

  ATTNKIT_DEVICE void run() const {
    const int queries = min(work.sequence.q_len - work.first, params.shape.query_tiles * kRows);
    load(queries);
#pragma unroll 1
    for (int tile = warp / kTeamWarps; tile * kRows < queries; tile += params.shape.teams) {
      attend(q[tile], work.first + tile * kRows);
    }
    tma_store_wait_read();
  }

  /// Warps share out the tiles of keys from the first warp on, and those of queries from the last.
  ATTNKIT_DEVICE void load(int queries) const {
    const Sequence& sequence = work.sequence;
    const int warps = params.shape.teams * kTeamWarps, kv_head = work.head / params.group;
    const auto for_own = [&](int first, int rows, auto visit) {
#pragma unroll 1
      for (int tile = first; tile * kRows < rows; tile += warps) visit(tile);
    };
    WarpLoads loads(reinterpret_cast<Mbarrier*>(q + params.shape.query_tiles)[warp]);
    for_own(warps - 1 - warp, queries, [&](int tile) {
      loads.start({params.q, sequence, Axis::kQueries, work.head}, q[tile],
                  work.first + tile * kRows);
    });
    for_own(warp, sequence.k_len, [&](int tile) {
      loads.start({params.k, sequence, Axis::kKeys, kv_head}, k[tile], tile * kRows);
      loads.start({params.v, sequence, Axis::kKeys, kv_head}, v[tile], tile * kRows);
    });
    loads.wait();
    if (params.workload.planned<kFeatures>() ||
        params.workload.mask.program.band.keys_of(sequence).size() < sequence.k_len) {
      for_own(warp, sequence.k_len, [&](int tile) {
        UnseenKeys<kRows, kFeatures>(params.workload, sequence, work.head, tile * kRows)
            .clear(v[tile]);
      });
      fence_proxy_async();
    }
    __syncthreads();
  }

  /// S = Q Kᵀ
  template <int kKeys>
  ATTNKIT_DEVICE Accumulator<kKeys> scores_of(Queries& queries, int first_key) const {
    Accumulator<kKeys> scores{};
    if constexpr (kTeamWarps > 1) {
      wgmma(scores, queries, k[first_key / kRows].template rows<kKeys>(first_key % kRows));
      wgmma_wait<0>(scores);
    } else {
#pragma unroll
      for (int key = 0; key < kKeys; key += kRows) {
        add_times_rows(scores.template columns<kRows>(key), queries, k[(first_key + key) / kRows]);
      }
    }
    return scores;
  }

  /// O += P V
  template <int kKeys>
  ATTNKIT_DEVICE void add_values(Accumulator<kDim>& out, RegisterOperand<Element, kKeys> weights,
                                 int first_key) const {
    if constexpr (kTeamWarps > 1) {
      wgmma_add(out, weights,
                v[first_key / kRows].template columns_within<kDim, kKeys>(0, first_key % kRows));
      wgmma_wait<0>(out);
    } else {
#pragma unroll
      for (int key = 0; key < kKeys; key += kRows) {
        add_times(out, weights.template columns<kRows>(key), v[(first_key + key) / kRows]);
      }
    }
  }

  /// The output leaves by way of the tile of queries.
  ATTNKIT_DEVICE void attend(Tile& rows, int team_row) const {
    const Workload& workload = params.workload;
    const int own = warp % kTeamWarps * kSlabRows, first_row = team_row + own;
    const HeadModifiers<Element, kFeatures> modifiers(workload.modifiers, work.sequence, work.head);
    const SlabKeys keys = SlabKeys::of<kFeatures, kRows>(workload, work.sequence, team_row);
    const int begin = uniform(keys.any.begin / kStepKeys * kStepKeys), end = uniform(keys.any.end);
    Queries queries = rows.load_rows(own);
    OnlineSoftmax softmax(workload.modifiers.unit);
    Accumulator<kDim> out{};

    const auto step = [&]<int kKeys>(Accumulator<kKeys> scores, int first_key) {
      const ScoreTile<Axis::kQueries> tile{work.sequence, work.head, first_row, first_key};
      modifiers.apply(scores, tile);
      if (keys.hides_some(first_key, kKeys))
        visibility_of<kKeys, kFeatures>(workload, tile).apply(scores);
      const PerRow rescale = softmax.absorb(scores);
      modifiers.drop(scores, tile);
      if (first_key != begin) out *= rescale;
      add_values(out, narrow<Element>(scores), first_key);
    };
    int key = begin;
#pragma unroll 1
    for (; key + kStepKeys - kSlabRows < end; key += kStepKeys)
      step(scores_of<kStepKeys>(queries, key), key);
#pragma unroll 1
    for (; key < end; key += kSlabRows) step(scores_of<kSlabRows>(queries, key), key);

    forward_epilogue<kFeatures>(out, softmax, params, work, first_row, [&] {
      TmaRows(params.out, work.sequence, Axis::kQueries, work.head)
          .store_async</*kReused=*/false>(narrow<Element>(out), rows, own, first_row);
    });
  }
};

template <class Element, int kDim, int kRows, Features kFeatures>
__global__ void __launch_bounds__(kMostShortWarps* kWarpSize,
                                  ShortForward<Element, kDim, kRows, kFeatures>::kBlocks)
    short_forward_kernel(const __grid_constant__ ShortForwardParams params) {
  pdl_wait();
  const SequenceTable& sequences = params.workload.sequences;
  const int block = blockIdx.x, line = block / params.query_blocks;
  const Work work{sequences[line / params.heads], line % params.heads,
                  block % params.query_blocks * params.shape.query_tiles * kRows};
  if (!params.workload.is_wanted() || work.sequence.q_len == 0) return;
  if (sequences.packed != nullptr && longer_side(work.sequence) > params.limit) return;
  ShortForward<Element, kDim, kRows, kFeatures>{params, work}.run();
}

template <DType kDType, int kDim>
void launch_short_forward(const ShortForwardParams& params, Queue& queue) {
  using Element = ElementOf<kDType>;
  const ShortShape& shape = params.shape;
  with_constant<kSlabRows, kRowsPerGroup>(shape.rows, [&](auto rows) {
    with_short_variant(params.workload, [&](auto features) {
      queue.launch(
          short_forward_kernel<Element, kDim, rows(), features()>,
          {.blocks =
               std::int64_t{params.workload.sequences.count} * params.heads * shape.query_blocks,
           .threads = shape.teams * shape.rows / kSlabRows * kWarpSize,
           .shared_bytes = ShortForward<Element, kDim, rows(), features()>::shared_bytes(shape),
           .pdl = true,
           .most_shared_bytes = kMostSharedBytes},
          params);
    });
  });
}

}  // namespace attnkit::gpu::sm90
