// Linear attention and the delta rule in chunks of 64 tokens (Yang et al., "Gated Delta Networks",
// 2024). With γ the decay since the chunk's start, e that until its end and Γ that between tokens:
//
//   P = Γ ⊙ Q Kᵀ β                       on and below the diagonal
//   X = (I - N)^-1,  N = -Γ ⊙ K Kᵀ β     below it
//   Z = X (V - γ K S)                    each token's v - k · S; in linear attention, V
//   O = γ Q S + P Z
//   S = kept S + Kᵀ (β e Z)
//
// Only the last three lines wait for the previous chunk. Two consumer warpgroups do those, a solver
// makes P and X up to two chunks ahead, and of the last group two warps load and two finish X. In
// reverse they run the adjoint.
//
// The loops of all roles must fit the instruction cache together. It holds 2048 instructions, and
// past some 2500 a chunk takes two cycles for each of them, whatever they do.
#pragma once

#include "cuda/sm90/linear/scan_consumer.cuh"
#include "cuda/sm90/linear/scan_loader.cuh"
#include "cuda/sm90/linear/scan_solver.cuh"

namespace attnkit::gpu::sm90 {

inline constexpr int kScanThreads = 4 * kThreadsPerGroup;

template <class Block>
__global__ void __launch_bounds__(kScanThreads, 1)
    scan_kernel(const __grid_constant__ ScanParams params) {
  constexpr int kSolver = Block::kMostConsumers;
  constexpr int kConsumerRegisters = Block::kChannels ? 160 : 176,
                kSolverRegisters = Block::kChannels ? 128 : 96, kLoaderRegisters = 64;
  static_assert(2 * kConsumerRegisters + kSolverRegisters + kLoaderRegisters ==
                registers_to_share(kScanThreads));

  const linear::ScanPlan& plan = params.plan;
  if (plan.place == 0) pdl_wait();
  // A carry that started now would crowd onto the few multiprocessors that a summary leaves free.
  if (!plan.summarises) pdl_launch_dependents();
  // What follows waits only for this scan, so it must not end before the one beside it.
  const auto await_earlier_scan = [] {
    if (blockIdx.x == gridDim.x - 1) pdl_wait();
  };
  const Leg leg = params.relay.leg_of(blockIdx.x);
  if (leg.run >= plan.blocks()) return await_earlier_scan();
  const Piece whole = plan.piece_of(leg.run);
  const int first_column = leg.run % plan.column_blocks * plan.block_columns;
  const int columns = min(plan.columns(whole) - first_column, plan.block_columns);
  if (columns <= 0) return await_earlier_scan();
  const Piece piece = whole.part(params.relay.steps_of(leg, whole.chunks()), plan.reverse);
  const int consumers = ceil_div(columns, kRowsPerGroup);
  float* const norms = first_column == 0 ? plan.norms_saved_by(piece) : nullptr;
  // The first loader hands on a summary's decay.
  if (leg.takes_baton) RelayFlags(params.relay).await_baton(leg, consumers * kWarpsPerGroup + 1);
  auto& shared = initialised_shared_memory<typename Block::Shared>(piece, leg, plan.columns(whole),
                                                                   norms, consumers);
  const int chunks = uniform(piece.chunks());
  const Block block{params, plan, shared, shared.piece, chunks, first_column, consumers};

  const Seat seat = Seat::of_this_warp();
  if (seat.group < kSolver) {
    setmaxnreg_inc<kConsumerRegisters>();
    if (seat.group < consumers) ScanConsumer(block, seat).run();
  } else if (seat.group == kSolver) {
    setmaxnreg_dec<kSolverRegisters>();
    solve_chunks(block, seat);
  } else {
    setmaxnreg_dec<kLoaderRegisters>();
    if (seat.warp < 2) {
      ScanLoader(block, seat.warp).run();
      await_earlier_scan();
    } else if (plan.rule.is_delta()) {
      finish_inverses(block, seat);
    }
  }
}

template <DType kDType, int kDim, bool kChannels>
void launch_scan(const ScanParams& params, Queue& queue) {
  using Block = ScanBlock<ElementOf<kDType>, kDim, kChannels>;
  static_assert(sizeof(typename Block::Shared) <= kMostSharedBytes);
  queue.launch(scan_kernel<Block>,
               {params.relay.blocks(), kScanThreads, sizeof(typename Block::Shared),
                /*pdl=*/true, scan_cluster(params.plan)},
               params);
}

}  // namespace attnkit::gpu::sm90
