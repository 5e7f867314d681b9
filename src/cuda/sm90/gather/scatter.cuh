// The backward's second kernel over selected keys. For each step of a list, it sums over the heads
//   dKᵀ = Qᵀ dS   and   dVᵀ = dOᵀ P,
// and adds the result to the sums of the step's keys. Those additions set the pace, and transposed,
// a warp's lanes add whole lines of 128 bytes.
//
// A block takes a range of one list's steps, up to 128 of its heads, and one slab of columns.
#pragma once

#include "cuda/sm90/gather/kernels.h"
#include "cuda/sm90/gather/key_adder.cuh"
#include "cuda/sm90/gather/work_rows.cuh"
#include "cuda/sm90/tile/tma.cuh"

namespace attnkit::gpu::sm90 {

/// The rows past the list's last head are zeros.
template <class Element, int kHeads, int kTerms>
class Scatter {
 public:
  static constexpr int kSlab = KeySums::kSlab;
  static constexpr int kTiles = ceil_div(kHeads, kWideRows);
  /// At least two blocks share a multiprocessor, so that one multiplies while another adds.
  static constexpr int kStages = kHeads * kTerms > 128 ? 3 : 4;

  using Scores = SharedTile<Element, kHeads, kKeysPerStep>;

  struct Shared {
    WideTile<Element, kSlab> rows[kTerms][kTiles];
    Scores scores[kStages];
    Mbarrier landed[kStages];

    ATTNKIT_DEVICE void init() {
      for (Mbarrier& barrier : landed) barrier.init(1);
    }
  };

  struct Grid {
    int slabs, head_blocks;

    ATTNKIT_HOST_DEVICE static Grid of(const ScatterParams& params) {
      return {ceil_div(params.sums.width, kSlab), ceil_div(params.saved.rows, kHeads)};
    }
  };

  /// Ranges come one after another, and the slabs that read the same scores run together.
  ATTNKIT_DEVICE Scatter(const ScatterParams& params, Shared& shared)
      : params_(params), shared_(shared) {
    const auto [slabs, head_blocks] = Grid::of(params);
    const int lists = params.lists.range.size(), piece = blockIdx.x / slabs / head_blocks;
    list_ = piece % lists;
    column_ = blockIdx.x % slabs * kSlab;
    first_head_ = blockIdx.x / slabs % head_blocks * kHeads;
    heads_ = min(params.saved.rows - first_head_, kHeads);
    range_ = piece / lists;
  }

  ATTNKIT_DEVICE void run() {
    const int counted = params_.saved.counts[list_];
    const ListWork work = params_.lists.of_list(params_.lists.range.begin + list_);
    if (work.token < 0) return;
    start_rows(work);
    const int count = uniform(counted), first = list_ * params_.saved.capacity;
    const int share = ceil_div(count, params_.ranges);
    steps_ = {first + range_ * share, first + min((range_ + 1) * share, count)};
    for (int stage = 0; stage < kStages; ++stage) request(stage);
    cp_async_wait_all();
    fence_proxy_async();
    __syncthreads();
    const int batch = params_.lists.sequences.packed != nullptr ? 0 : work.sequence.index;
    const std::int64_t first_row = params_.sums.first_row(batch, work.kv_head);

    const KeySums& to = params_.sums;
    const int column = column_ + threadIdx.x / kWarpSize * kRowsPerWarp + thread_row();
    const KeyAdder adder(to, first_row, column, column_ + kSlab <= to.width);

    for (int step = steps_.begin; step < steps_.end; ++step) {
      const auto slots = Shares::Slots::of(params_.saved.slots + std::int64_t{step} * kKeysPerStep);
      Sums sums[2];
      add_term<0>(sums);
      // Only the first term has a factor.
      for (Sums& half : sums) half *= PerRow{params_.terms[0].factor, params_.terms[0].factor};
      if constexpr (kTerms == 2) add_term<1>(sums);
      adder.add(Shares(slots, sums));
    }
  }

 private:
  using Sums = Accumulator<kKeysPerStep>;  // of 64 columns of the slab

  /// Starts to load the block's tile of scores with this number.
  ATTNKIT_DEVICE void request(int number) const {
    const int term = number % kTerms, step = steps_.begin + number / kTerms;
    if (uniform(threadIdx.x / kWarpSize) != 0 || step >= steps_.end) return;
    const std::int64_t tile = 2 * std::int64_t{step} + params_.terms[term].scores;
    const std::int64_t row = tile * params_.saved.rows + first_head_;
    Mbarrier& landed = shared_.landed[number % kStages];
    if (elect_one()) {
      const int bytes = heads_ * kPanelRowBytes;
      landed.expect_tx(bytes);
      tma_load_bulk(shared_.scores[number % kStages],
                    static_cast<const char*>(params_.saved.scores) + row * kPanelRowBytes, landed,
                    bytes);
    }
    landed.arrive();
  }

  /// Each warp loads one tile of q or d_out.
  ATTNKIT_DEVICE void start_rows(const ListWork& work) const {
    for (int at = heads_ * 8 + threadIdx.x; at < kHeads * 8; at += kThreadsPerGroup) {
      for (Scores& stage : shared_.scores) reinterpret_cast<uint4*>(&stage)[at] = {};
    }
    const int warp = uniform(threadIdx.x / kWarpSize), term = warp / kTiles, tile = warp % kTiles;
    if (term >= kTerms) return;
    const Rows& array = params_.terms[term].rows;
    const auto row_at = [&](int row) {
      return work_row(params_.lists, work, first_head_ + tile * kWideRows + row)
          .in<const Element>(array);
    };
    gather_rows<Element>(row_at, array.columns).load_async(shared_.rows[term][tile], column_);
  }

  template <int kTerm>
  ATTNKIT_DEVICE void add_term(Sums (&sums)[2]) {
    constexpr int kDepth = kHeads / kTiles;
    const int stage = uniform(taken_ % kStages);
    shared_.landed[stage].wait(taken_ / kStages % 2);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto right =
          shared_.scores[stage].template columns_within<kKeysPerStep, kDepth>(0, tile * kDepth);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto left =
            shared_.rows[kTerm][tile].template columns_within<64, kDepth>(64 * half, 0);
        kTerm == 0 && tile == 0 ? wgmma(sums[half], left, right)
                                : wgmma_add(sums[half], left, right);
      }
    }
    wgmma_wait<0>(sums[0], sums[1]);
    __syncthreads();
    request(taken_++ + kStages);
  }

  const ScatterParams& params_;
  Shared& shared_;
  Range steps_;  // among those of all lists
  int list_, range_, column_, first_head_, heads_;
  int taken_ = 0;  // tiles of scores
};

template <class Kernel>
__global__ void __launch_bounds__(kThreadsPerGroup)
    scatter_kernel(const __grid_constant__ ScatterParams params) {
  auto& shared = initialised_shared_memory<typename Kernel::Shared>();
  pdl_wait();
  Kernel(params, shared).run();
}

template <DType kDType>
void launch_scatter(const ScatterParams& params, Queue& queue) {
  const int rows = params.saved.rows;
  with_constant<16, 64, 128>(rows == 16 ? rows : round_up(rows, 64), [&](auto heads) {
    with_constant<1, 2>(params.term_count, [&](auto terms) {
      using Kernel = Scatter<ElementOf<kDType>, heads(), terms()>;
      const auto [slabs, head_blocks] = Kernel::Grid::of(params);
      const std::int64_t pieces = std::int64_t{params.ranges} * params.lists.range.size();
      queue.launch(scatter_kernel<Kernel>,
                   {.blocks = pieces * head_blocks * slabs,
                    .threads = kThreadsPerGroup,
                    .shared_bytes = sizeof(typename Kernel::Shared),
                    .pdl = true},
                   params);
    });
  });
}

}  // namespace attnkit::gpu::sm90
