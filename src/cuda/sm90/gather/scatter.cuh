// The backward's second kernel over selected keys. For each step of a list, it sums over the heads
//   dKᵀ = Qᵀ dS   and   dVᵀ = dOᵀ P,
// and adds the result to the sums of the step's keys. Those additions set the pace, and transposed,
// a warp's lanes add whole lines of 128 bytes.
//
// A block takes a range of one list's steps, up to 128 of its heads, and one slab of columns.
#pragma once

#include "cuda/gather/key_sums.cuh"
#include "cuda/sm90/gather/kernels.h"
#include "cuda/sm90/tile/tma.cuh"
#include "cuda/sm90/wide/row_gather.cuh"

namespace attnkit::gpu::sm90 {

/// Adds the first `kCount` of the `values` atomically.
template <int kCount>
ATTNKIT_DEVICE void red_add(float* to, float4 values) {
  const auto [x, y, z, w] = values;
  if constexpr (kCount == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x), "f"(y), "f"(z), "f"(w));
  } else {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x), "f"(y));
  }
}

/// The rows past the list's last head are zeros.
template <class Element, int kHeads, int kTerms>
class Scatter {
 public:
  static constexpr int kSlab = KeySums::kSlab;
  static constexpr int kDepth = min_of(kHeads, kWideRows), kTiles = kHeads / kDepth;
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
    terms_ = kTerms == 2 && column_ < params.terms[1].rows.columns ? 2 : 1;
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

    int taken = 0;
    for (int step = steps_.begin; step < steps_.end; ++step) {
      // Thread `c` of a row has keys 8 c to 8 c + 7 of each 32, as the scores were saved.
      int4 slots[4];
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const int* own = params_.saved.slots + std::int64_t{step} * kKeysPerStep + 4 * thread_column();
        slots[at] = __ldg(reinterpret_cast<const int4*>(own + at / 2 * 32 + at % 2 * 4));
      }
      Sums sums[2];
      multiply<0>(sums, taken++);
      // Only the first term has a factor.
      for (Sums& half : sums) half *= PerRow{params_.terms[0].factor, params_.terms[0].factor};
      if constexpr (kTerms == 2) {
        if (terms_ == 2) multiply<1>(sums, taken++);
      }
      add(sums, slots, first_row);
    }
  }

 private:
  using Sums = Accumulator<kKeysPerStep>;  // of 64 columns of the slab

  /// Starts to load the block's tile of scores with this number.
  ATTNKIT_DEVICE void request(int number) const {
    const int term = number & (terms_ - 1), step = steps_.begin + (number >> (terms_ - 1));
    if (uniform(threadIdx.x / kWarpSize) != 0 || step >= steps_.end) return;
    const std::int64_t tile = 2 * std::int64_t{step} + params_.terms[term].scores;
    const std::int64_t row = tile * params_.saved.rows + first_head_;
    Mbarrier& landed = shared_.landed[number % kStages];
    if (elect_one()) {
      const int bytes = heads_ * kPanelRowBytes;
      landed.expect_tx(bytes);
      tma_load_bulk(shared_.scores[number % kStages], static_cast<const char*>(params_.saved.scores) + row * kPanelRowBytes, landed, bytes);
}
    landed.arrive();
  }

  /// Each warp loads one tile of q or d_out.
  ATTNKIT_DEVICE void start_rows(const ListWork& work) const {
    for (int at = heads_ * 8 + threadIdx.x; at < kHeads * 8; at += kThreadsPerGroup) {
      for (Scores& stage : shared_.scores) reinterpret_cast<uint4*>(&stage)[at] = {};
    }
    const int warp = uniform(threadIdx.x / kWarpSize), term = warp / kTiles, tile = warp % kTiles;
    if (term >= terms_) return;
    const Rows& array = params_.terms[term].rows;
    const auto row_at = [&](int row) -> const Element* {
      const int head = first_head_ + tile * kWideRows + row;
      if (head >= work.rows) return nullptr;
      return array.at<const Element>(work.sequence, Axis::kQueries, work.token, work.head + head);
    };
    gather_rows<Element>(row_at, array.columns).load_async(shared_.rows[term][tile], column_);
  }

  template <int kTerm>
  ATTNKIT_DEVICE void multiply(Sums (&sums)[2], int number) const {
    const int stage = uniform(number % kStages);
    shared_.landed[stage].wait(number / kStages % 2);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto left = shared_.rows[kTerm][tile].template columns_within<64, kDepth>(64 * half, 0);
        const auto right =
            shared_.scores[stage].template columns_within<kKeysPerStep, kDepth>(0, tile * kDepth);
        kTerm == 0 && tile == 0 ? wgmma(sums[half], left, right) : wgmma_add(sums[half], left, right);
      }
    }
    wgmma_wait<0>(sums[0], sums[1]);
    __syncthreads();
    request(number + kStages);
  }

  /// Calls `visit(slot, shares)` for each of the thread's keys, with its 4 columns.
  template <class Visit>
  ATTNKIT_DEVICE static void for_each_key(Sums (&sums)[2], const int4 (&slots)[4], Visit visit) {
#pragma unroll
    for (int key = 0; key < 16; ++key) {
      const auto [x, y, z, w] = slots[key / 4];
      const int column = key / 2 * 8 + key % 2;
      visit(key % 4 == 0 ? x : key % 4 == 1 ? y : key % 4 == 2 ? z : w,
            float4{sums[0].at(0, column), sums[0].at(1, column), sums[1].at(0, column),
                   sums[1].at(1, column)});
    }
  }

  ATTNKIT_DEVICE void add(Sums (&sums)[2], const int4 (&slots)[4], std::int64_t first_row) const {
    const KeySums& to = params_.sums;
    const int column = column_ + threadIdx.x / kWarpSize * kRowsPerWarp + thread_row();
    const bool is_whole = column_ + kSlab <= to.width;
    if (to.mode == KeySums::Mode::kFloats) {
      float* own = static_cast<float*>(to.sums) + first_row * to.width + to.place_of(column);
      int signs = 0;
      for_each_key(sums, slots, [&](int slot, float4) { signs |= slot; });
      const bool has_all_keys = __all_sync(kAllLanes, signs >= 0);
      const auto add_first = [&]<int kCount, bool kChecks>() {
        for_each_key(sums, slots, [&](int slot, float4 shares) {
          if (!kChecks || slot >= 0) red_add<kCount>(indexed(own, slot, 4 * to.width), shares);
        });
      };
      // Behind branches, each addition would wait for the registers of the one before.
      if (is_whole) {
        has_all_keys ? add_first.template operator()<4, false>() : add_first.template operator()<4, true>();
      } else {
        has_all_keys ? add_first.template operator()<2, false>() : add_first.template operator()<2, true>();
      }
    } else if (to.mode == KeySums::Mode::kMeasure) {
      for_each_key(sums, slots, [&](int slot, float4 shares) {
        std::uint32_t largest = max(max(size_bits(shares.x), size_bits(shares.y)),
                                    max(size_bits(shares.z), size_bits(shares.w)));
#pragma unroll
        for (int distance = kLanesPerRow; distance < kWarpSize; distance *= 2) {
          largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
        }
        if (slot < 0 || thread_row() != 0) return;
        std::uint32_t* known = &to.largest[first_row + slot];
        if (largest > __ldcg(known)) atomicMax(known, largest);
      });
    } else {
      for_each_key(sums, slots, [&](int slot, float4 shares) {
        if (slot < 0) return;
        const std::int64_t row = first_row + slot;
        const double units = units_per_one(to, row);
        add_fixed_point(to, row, column, shares.x, units);
        add_fixed_point(to, row, column + 8, shares.y, units);
        if (!is_whole) return;
        add_fixed_point(to, row, column + 64, shares.z, units);
        add_fixed_point(to, row, column + 72, shares.w, units);
      });
    }
  }

  const ScatterParams& params_;
  Shared& shared_;
  Range steps_;  // among those of all lists
  int list_, range_, column_, first_head_, heads_;
  int terms_;  // the values have no RoPE part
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
