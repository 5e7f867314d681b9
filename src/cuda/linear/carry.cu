// Passes the state from cut to cut, through each piece's affine map.
#include "cuda/linear/kernels.h"
#include "cuda/linear/retention.cuh"
#include "cuda/ptx/warp.cuh"

namespace attnkit::gpu::linear {
namespace {

/// The cuts of one head of a sequence, in the order of the scan.
struct Chain {
  int first, step, count, head;

  /// Chains go by their sequence, or by their first cut where cuts are fewer.
  ATTNKIT_HOST_DEVICE static int count_in(const Pieces& pieces) {
    return min_of(pieces.sequences.count, pieces.cuts.count) * pieces.heads;
  }

  ATTNKIT_DEVICE static Chain of(const ScanPlan& plan, int number) {
    const Pieces& pieces = plan.pieces;
    Sequence sequence;
    if (pieces.sequences.count <= pieces.cuts.count) {
      sequence = pieces.sequences[number / pieces.heads];
    } else if (const Piece piece = pieces[number]; piece.tokens.begin == pieces.cuts.spacing) {
      sequence = piece.sequence;
    }
    const int count = max(sequence.q_len - 1, 0) / pieces.cuts.spacing;
    return {pieces.cuts.before(sequence, 0) + (plan.reverse ? count : 1), plan.reverse ? -1 : 1,
            count, number % pieces.heads};
  }

  ATTNKIT_DEVICE int cut(int rank) const { return first + rank * step; }
};

constexpr int kThreads = 256;

/// Where the map is a number, each element goes its own way.
__global__ void carry_decays_kernel(const __grid_constant__ ScanPlan plan, int blocks_per_head) {
  // So many summaries are read before any is used, as the time goes into waiting for them.
  constexpr int kBatch = 8;
  pdl_wait();
  pdl_launch_dependents();
  const Chain chain = Chain::of(plan, blockIdx.x / blocks_per_head);
  const auto at = [&](int rank, int element) -> float& {
    return plan.at_cuts.of_head(chain.cut(rank), chain.head).data[element];
  };
  const int element = blockIdx.x % blocks_per_head * kThreads + threadIdx.x;
  if (chain.count < 2 || element >= plan.dim * plan.v_dim) return;

  float state = at(0, element);
  for (int base = 1; base < chain.count; base += kBatch) {
    float terms[kBatch] = {}, log_decays[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (base + i >= chain.count) continue;
      terms[i] = at(base + i, element);
      log_decays[i] = plan.summary_decays[chain.cut(base + i) * plan.pieces.heads + chain.head];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Retention kept = Retention::of(log_decays[i]);
      state = kept.update(kept.unless_cleared(state), terms[i]);
      if (base + i < chain.count) at(base + i, element) = state;
    }
  }
}

constexpr int kLanesPerSum = 4, kRowsPerTurn = 128;

/// A block has a few columns. Its time goes into waiting for each map, so lanes share each sum.
template <int kColumns>
__global__ void __launch_bounds__(kRowsPerTurn* kLanesPerSum)
    carry_matrices_kernel(const __grid_constant__ ScanPlan plan, int blocks_per_head) {
  __shared__ __align__(16) float states[2][kMaxGpuDim][kColumns];
  pdl_wait();
  pdl_launch_dependents();
  const Chain chain = Chain::of(plan, blockIdx.x / blocks_per_head);
  const int part = threadIdx.x % kLanesPerSum,
            first_column = blockIdx.x % blocks_per_head * kColumns;
  for (int rank = 0; rank < chain.count; ++rank) {
    const HeadState map = plan.at_cuts.of_head(chain.cut(rank), chain.head);
    for (int first_row = 0; first_row < plan.dim; first_row += kRowsPerTurn) {
      const int row = first_row + threadIdx.x / kLanesPerSum;
      const auto owns = [&](int i) {
        return i % kLanesPerSum == part && row < plan.dim && first_column + i < plan.v_dim;
      };
      float sums[kColumns];
#pragma unroll
      for (int i = 0; i < kColumns; ++i) sums[i] = owns(i) ? map.at(row, first_column + i) : 0.0F;
      for (int first = part; rank > 0 && row < plan.dim && first < plan.dim;
           first += kRowsPerTurn) {
        float weights[kRowsPerTurn / kLanesPerSum];
#pragma unroll
        for (int at = 0; at < kRowsPerTurn; at += kLanesPerSum) {
          weights[at / kLanesPerSum] =
              first + at < plan.dim ? map.at(row, plan.transition_column + first + at) : 0.0F;
        }
#pragma unroll
        for (int at = 0; at < kRowsPerTurn; at += kLanesPerSum) {
          const float weight = weights[at / kLanesPerSum];
          if (weight == 0.0F) continue;  // what is cleared may be infinite
#pragma unroll
          for (int i = 0; i < kColumns; ++i) {
            sums[i] = fmaf(weight, states[1 - rank % 2][first + at][i], sums[i]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const float sum = sum_over<kLanesPerSum>(sums[i]);
        if (owns(i)) map.at(row, first_column + i) = states[rank % 2][row][i] = sum;
      }
    }
    __syncthreads();
  }
}

}  // namespace

void carry_states(const ScanPlan& plan, Queue& queue) {
  const std::int64_t chains = Chain::count_in(plan.pieces);
  if (plan.summary_decays != nullptr) {
    const int blocks = ceil_div(plan.dim * plan.v_dim, kThreads);
    queue.launch(carry_decays_kernel, {.blocks = chains * blocks, .threads = kThreads, .pdl = true},
                 plan, blocks);
  } else {
    const bool has_room = chains * ceil_div(plan.v_dim, 4) <= queue.info().multiprocessors;
    with_constant<4, 8>(has_room ? 4 : 8, [&](auto columns) {
      const int blocks = ceil_div(plan.v_dim, columns());
      queue.launch(carry_matrices_kernel<columns()>,
                   {.blocks = chains * blocks, .threads = kRowsPerTurn * kLanesPerSum, .pdl = true},
                   plan, blocks);
    });
  }
}

}  // namespace attnkit::gpu::linear
