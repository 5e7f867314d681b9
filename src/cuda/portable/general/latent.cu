// Latent attention in its absorbed form, in one launch and all in fp32. For each tile of queries:
//   absorbed = q · w_up_kᵀ;   mixed = attention of absorbed on the latents;   out = mixed · w_up_v.
// At large ranks the two intermediate tiles outgrow shared memory, so a block keeps them in scratch
// memory of its own.
#include <algorithm>

#include "cuda/portable/general/attend.cuh"
#include "cuda/portable/general/attention.h"
#include "cuda/portable/general/route.cuh"

namespace attnkit::gpu::general {
namespace {

struct LatentParams : ForwardParams {
  Operands absorption, attention, expansion;
  Matrix absorbed, mixed;  ///< [blocks, 64, 1, rank]
  Matrix out;
  KeptTiles tiles;
};

ATTNKIT_DEVICE Place scratch_place() { return {static_cast<int>(blockIdx.x), lane_row(), 0}; }

/// The absorbed queries lie in scratch memory, and their RoPE part in the caller's array.
struct LatentRoute : TileRoute<Axis::kQueries> {
  static constexpr bool kConverts = true;

  using TileRoute::TileRoute;

  ATTNKIT_DEVICE Place kept_place(int product) const {
    return product == 0 ? scratch_place() : TileRoute::kept_place();
  }
};

/// A route of one step.
struct OneTile {
  static constexpr bool kConverts = true;

  using Step = PassingTile;

  Place kept, passing;

  ATTNKIT_DEVICE Step start() const { return {0}; }
  ATTNKIT_DEVICE Step after(Step) const { return {}; }
  ATTNKIT_DEVICE Place kept_place(int) const { return kept; }
  ATTNKIT_DEVICE Place passing_place(Step) const { return passing; }
};

/// result = input · weightsᵀ, with one head's weights. The places are those of `lane_row()`.
ATTNKIT_DEVICE void project(const Operands& operands, Place input, int head, const Matrix& result,
                            Place output) {
#pragma unroll 1
  for (int first = 0; first < result.columns; first += kTileRows) {
    OneTile route;
    route.kept = input;
    if (first + lane_row() < result.columns) route.passing = {0, first + lane_row(), head};
    ChunkStream<float, OneTile> stream(operands, route, Range{});
    Scores tile{};
    stream.add_product(tile, 0);
    Workspace<float>::of_block().store(tile, result, result.row(output),
                                       slab_at<kTileRows>(first, result));
  }
}

ATTNKIT_DEVICE void mix_latents(const LatentParams& params, const Work& work, Range slab) {
  const float scale = params.workload.modifiers.scale;
  LatentRoute route(params.workload, work);
  OnlineSoftmax softmax(1.0F);
  auto mixed = attend<float, 2>(params.attention, route, slab, [&](Scores& scores, auto step) {
    scores *= PerRow{scale, scale};
    if (step.partial) route.visibility_of(step).apply(scores);
    return softmax.absorb</*kExact=*/true>(scores);
  });

  forward_epilogue<Features::kMasked>(mixed, softmax, params, work, work.first + warp_row(), [&] {
    Workspace<float>::of_block().store(mixed, params.mixed, params.mixed.row(scratch_place()),
                                       slab);
  });
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    latent_kernel(const __grid_constant__ LatentParams params) {
  for (std::int64_t number = blockIdx.x; number < params.tiles.count(); number += gridDim.x) {
    const Work work = params.tiles.work(params.workload.sequences, number);
    if (work.first >= work.sequence.q_len) continue;
    const auto query = [&] {
      return Place::of(work.sequence, Axis::kQueries, work.first + lane_row(), work.head);
    };

    project(params.absorption, query(), work.head, params.absorbed, scratch_place());
#pragma unroll 1
    for (int first = 0; first < params.mixed.columns; first += kForwardSlab<float>) {
      mix_latents(params, work, slab_at<kForwardSlab<float>>(first, params.mixed));
    }
    project(params.expansion, scratch_place(), work.head, params.out, query());
  }
}

/// Weights [rank, heads, dim] as rows along `row_axis`, which is 0 or 2.
Matrix weight_rows(const TensorView& weights, int row_axis) {
  const auto& shape = weights.shape;
  const auto& strides = weights.strides;
  const int column_axis = 2 - row_axis;
  return Matrix::of({weights.data,
                     weights.dtype,
                     weights.device,
                     4,
                     {1, shape[row_axis], shape[1], shape[column_axis]},
                     {0, strides[row_axis], strides[1], strides[column_axis]}});
}

}  // namespace

void latent_forward(const MlaProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  const AttentionProblem& attention = problem.attention;
  if (arrays.out.elements() == 0) return;
  LatentParams params{ForwardParams::of(attention, arrays, arrays.out, {}, queue)};
  if (attention.sequences() == 0) return;

  params.tiles = KeptTiles::of(attention, Axis::kQueries);
  const std::int64_t blocks = std::min<std::int64_t>(
      params.tiles.count(), queue.info().multiprocessors * kBlocksPerMultiprocessor);
  // One allocation, as each costs host time: head 0 is `absorbed` and head 1 is `mixed`.
  TensorView both = attention.q;
  both.shape = {blocks, kTileRows, 2, round_up(problem.rank(), 4)};
  both = queue.scratch_like(both, DType::kFloat32);
  both.shape[3] = problem.rank();
  params.absorbed = params.mixed = Matrix::of(both);
  params.mixed.data += params.mixed.head_bytes;

  const Matrix latents = Matrix::of(attention.k);
  const auto rope = [](const OptionalTensor& part) { return part ? Matrix::of(*part) : Matrix{}; };
  params.absorption = {{Matrix::of(attention.q)}, {weight_rows(problem.w_up_k, 0)}};
  params.attention = {{params.absorbed, rope(problem.q_rope)},
                      {latents, rope(problem.k_rope), latents}};
  params.expansion = {{params.mixed}, {weight_rows(problem.w_up_v, 2)}};
  params.out = Matrix::of(arrays.out);
  queue.launch(latent_kernel, grid_of(blocks), params);
}

}  // namespace attnkit::gpu::general
