// Linear attention in chunks of 64 tokens:
//   out = (q · kᵀ, weighed by the decays) · v  +  reads * (q · S),
//   S = kept * S + kᵀ · (writes * v).
// A warpgroup keeps 64 columns of S in its registers, transposed, for the whole piece. The weights,
// S and writes * v are rounded to 16 bits for the products, in fp16 each row in a unit of its own.
#pragma once

#include "cuda/linear/decay/decay.cuh"
#include "cuda/linear/units.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tile/roles.cuh"
#include "cuda/sm90/tile/tma.cuh"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {

template <class Element, int kDim, int kValueDim>
struct LinearScan {
  static constexpr int kTokens = linear::kChunkTokens;
  static constexpr LinearTuning kTuning = linear_tuning(kDim, kValueDim);
  static constexpr int kConsumers = kValueDim / kRowsPerGroup;
  static constexpr int kThreads = kConsumers * kThreadsPerGroup + kWarpSize;

  using Params = LinearParams;
  using KeyTile = SharedTile<Element, kTokens, kDim>;
  using ValueTile = SharedTile<Element, kTokens, kValueDim>;

  /// A warp's 16 columns of S as rows, each in the unit of the values last written to it.
  struct State {
    Accumulator<kDim> values;
    linear::RowUnits units;
  };

  /// A warpgroup's columns of S, where they can be the right side of a product.
  using StateTile = SharedTile<Element, kRowsPerGroup, kDim>;

  struct Shared {
    KeyTile q[kTuning.stages], k[kTuning.stages];
    ValueTile v[kTuning.stages];
    StateTile state[kConsumers];
    SharedTile<Element, kTokens, kRowsPerGroup> out[kConsumers];
    linear::ChunkDecay decay[kTuning.stages];
    Ring<kTuning.stages> ring;
    linear::SharedUnits<Element, kRowsPerGroup> state_units[kConsumers];
  };

  template <class Visit>
  ATTNKIT_DEVICE static void for_each_chunk(const linear::Piece& piece, bool reverse, Visit visit) {
    const int count = ceil_div(piece.tokens.size(), kTokens);
#pragma unroll 1
    for (int rank = 0; rank < count; ++rank) {
      visit(piece.tokens.begin + (reverse ? count - 1 - rank : rank) * kTokens);
    }
  }

  ATTNKIT_DEVICE static TmaRows rows_of(const TensorMap& array, const linear::Piece& piece) {
    return {array, piece.sequence, Axis::kQueries, piece.head};
  }

  ATTNKIT_DEVICE static void load(const Params& params, Shared& shared,
                                  const linear::Piece& piece) {
    const linear::ScanPlan& plan = params.plan;
    const int bytes = (plan.summarises() ? 1 : 2) * sizeof(KeyTile) + sizeof(ValueTile);
    RingWriter stages(shared.ring);
    float total = 0.0F;
    for_each_chunk(piece, plan.reverse, [&](int first) {
      const auto sums = linear::ChunkDecay::sum(plan.gates, piece, first);
      total += sums.total;
      shared.decay[stages.acquire()].set(sums, plan);
      stages.fill(bytes, [&](int stage, Mbarrier& done) {
        if (!plan.summarises()) rows_of(params.q, piece).load_async(shared.q[stage], first, done);
        rows_of(params.k, piece).load_async(shared.k[stage], first, done);
        rows_of(params.v, piece).load_async(shared.v[stage], first, done);
      });
    });
    if (plan.summarises() && lane_index() == 0) plan.summary_decays[blockIdx.x] = total / kLog2E;
  }

  ATTNKIT_DEVICE static void compute(const Params& params, Shared& shared,
                                     const linear::Piece& piece, int warp) {
    const linear::ScanPlan& plan = params.plan;
    const int group = warp / kWarpsPerGroup, first_row = warp % kWarpsPerGroup * kRowsPerWarp;
    const int own_column = warp * kRowsPerWarp + thread_row();
    RingReader stages(shared.ring);
    State state;
    state.values.for_each([&](float& value, int half, int row) {
      value =
          plan.entering.read(piece.slot, piece.head, thread_column() + row, own_column + 8 * half);
    });

    for_each_chunk(piece, plan.reverse, [&](int first) {
      const int stage = stages.acquire();
      const linear::ChunkDecay& decay = shared.decay[stage];
      if (!plan.summarises()) {
        Accumulator<kTokens> scores;
        Accumulator<kRowsPerGroup> out;
        publish(state, shared, group, first_row);
        wgmma(scores, shared.q[stage].rows(), shared.k[stage].rows());   // A = Q Kᵀ
        wgmma(out, shared.q[stage].rows(), shared.state[group].rows());  // O = Q S
        wgmma_wait<1>(scores);
        decay.weigh(scores, first_row, plan);
        const linear::RowUnits units = linear::fit_rows<Element>(scores);
        auto weights = narrow<Element>(scores);
        wgmma_wait<0>(out);
        shared.state_units[group].multiply_columns(out);
        out *= plan.read_scale * decay.reads(first_row) * units.inverses();
        // O += (decays ⊙ A) V
        wgmma_add(out, weights, shared.v[stage].template columns<64>(group * kRowsPerGroup));
        wgmma_wait<0>(out);
        out *= units.sizes();
        rows_of(params.out, piece)
            .store_async(narrow<Element>(out), shared.out[group], first_row, first + first_row,
                         group * kRowsPerGroup);
      }
      write(state, shared, stage, warp);
      stages.release();
    });

    if (const int index = plan.leaves_at(piece); index >= 0) {
      state.values *= state.units.sizes();
      state.values.for_each([&](float value, int half, int row) {
        *plan.leaving.at(index, piece.head, thread_column() + row, own_column + 8 * half) = value;
      });
    }
    tma_store_wait_read();
  }

  /// Rounds the state into shared memory.
  ATTNKIT_DEVICE static void publish(State state, Shared& shared, int group, int first_row) {
    const PerRow sizes = state.units.sizes() * linear::fit_rows<Element>(state.values).sizes();
    named_barrier_sync(group, kThreadsPerGroup);  // no warp is still reading the last one
    shared.state[group].store(first_row, narrow<Element>(state.values));
    shared.state_units[group].set(first_row, sizes);
    fence_proxy_async();
    named_barrier_sync(group, kThreadsPerGroup);
  }

  /// Takes the state through a chunk.
  ATTNKIT_DEVICE static void write(State& state, const Shared& shared, int stage, int warp) {
    const linear::ChunkDecay& decay = shared.decay[stage];
    Accumulator<kTokens> terms = written_values(shared.v[stage], decay, warp * kRowsPerWarp);
    // What is cleared is dropped, not multiplied by 0, so that an infinity does not outlast it.
    if (uniform(decay.kept() == 0.0F)) {
      state.values = {};
      terms.for_each([&](float& term, int, int token) {
        const float2 by = decay.writes(thread_column() + token - token % 2);
        if ((token % 2 == 0 ? by.x : by.y) == 0.0F) term = 0.0F;
      });
    }
    const linear::RowUnits units = linear::fit_rows<Element>(terms);
    auto written = narrow<Element>(terms);
    state.values *= decay.kept() * state.units.sizes() * units.inverses();
    state.units = units;
    wgmma_add(state.values, written, shared.k[stage].columns());  // Sᵀ += (writes ⊙ V)ᵀ K
    wgmma_wait<0>(state.values);
  }

  /// 16 columns of the values, transposed, each token times its share in the leaving state.
  ATTNKIT_DEVICE static auto written_values(const ValueTile& v, const linear::ChunkDecay& decay,
                                            int first_column) {
    Accumulator<kTokens> terms;
#pragma unroll
    for (int token = 0; token < kTokens; token += 16) {
      const uint4 loaded = v.template load<true>(token, first_column);
      const std::uint32_t pairs[4] = {loaded.x, loaded.z, loaded.y, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = token + i / 2 * 8;
        const float2 by = decay.writes(first + thread_column());
        const float2 values = unpack<Element>(pairs[i]);
        terms.at(i % 2, first) = values.x * by.x;
        terms.at(i % 2, first + 1) = values.y * by.y;
      }
    }
    return terms;
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kTuning.blocks_per_multiprocessor)
    linear_scan_kernel(const __grid_constant__ LinearParams params) {
  constexpr int kConsumerWarps = Kernel::kConsumers * kWarpsPerGroup;
  auto& shared = shared_memory<typename Kernel::Shared>();
  const linear::Piece piece = params.plan.pieces[blockIdx.x];
  if (!params.plan.runs(piece)) return;
  if (threadIdx.x == 0) {
    shared.ring.init(1, kConsumerWarps);
    fence_proxy_async();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kConsumerWarps) {
    Kernel::compute(params, shared, piece, warp);
  } else {
    Kernel::load(params, shared, piece);
  }
}

template <DType kDType, int kDim, int kValueDim>
void launch_linear_scan(const LinearParams& params, Queue& queue) {
  using Kernel = LinearScan<ElementOf<kDType>, kDim, kValueDim>;
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  static_assert((kBytes + 1024) * Kernel::kTuning.blocks_per_multiprocessor <= 228 * 1024);
  queue.launch(linear_scan_kernel<Kernel>, {params.plan.pieces.count(), Kernel::kThreads, kBytes},
               params);
}

}  // namespace attnkit::gpu::sm90
