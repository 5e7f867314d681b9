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

template <class Element>
class Scatter {
 public:
  static constexpr int kSlab = KeySums::kSlab, kHeads = 2 * kWideRows, kStages = 5;

  struct Shared {
    WideTile<Element, kSlab> rows[2][kHeads / kWideRows];  // for each term
    WideTile<Element, kKeysPerStep> scores[kStages];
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
    const int list = piece % lists, range = piece / lists, count = uniform(params.saved.counts[list]);
    const auto step_at = [&](std::int64_t at) {
      return list * params.saved.capacity + static_cast<int>(count * at / params.ranges);
    };
    steps_ = {step_at(range), step_at(range + 1)};
    list_ = params.lists.range.begin + list;
    column_ = blockIdx.x % slabs * kSlab;
    first_head_ = blockIdx.x / slabs % head_blocks * kHeads;
    tiles_per_term_ = params.saved.rows - first_head_ > kWideRows ? 2 : 1;
    terms_ = params.term_count == 2 && column_ < params.terms[1].rows.columns ? 2 : 1;
  }

  ATTNKIT_DEVICE void run() {
    if (steps_.size() == 0) return;
    for (int stage = 0; stage < kStages; ++stage) request(stage);
    const ListWork work = params_.lists.of_list(list_);
    load_rows(work);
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
      Sums sums[2] = {};
      for (int term = 0; term < terms_; ++term) {
        for (int tile = 0; tile < tiles_per_term_; ++tile) {
          multiply(sums, shared_.rows[term][tile], rows_of(tile), taken++);
        }
        // Only the first term has a factor.
        if (const float factor = params_.terms[term].factor; factor != 1.0F) {
          for (Sums& half : sums) half *= PerRow{factor, factor};
        }
      }
      add(sums, slots, first_row);
    }
  }

 private:
  using Sums = Accumulator<kKeysPerStep>;  // of 64 columns of the slab

  ATTNKIT_DEVICE int rows_of(int tile) const {
    return min(params_.saved.rows - first_head_ - tile * kWideRows, kWideRows);
  }

  /// Starts to load the block's tile of scores with this number.
  ATTNKIT_DEVICE void request(int number) const {
    const int tile = number & (tiles_per_term_ - 1), of_terms = number >> (tiles_per_term_ - 1);
    const int term = of_terms & (terms_ - 1), step = steps_.begin + (of_terms >> (terms_ - 1));
    if (threadIdx.x >= kWarpSize || step >= steps_.end) return;
    const std::int64_t row = (2 * std::int64_t{step} + params_.terms[term].scores) * params_.saved.rows +
                             first_head_ + tile * kWideRows;
    Mbarrier& landed = shared_.landed[number % kStages];
    if (elect_one()) {
      const int bytes = rows_of(tile) * kPanelRowBytes;
      landed.expect_tx(bytes);
      tma_load_bulk(shared_.scores[number % kStages],
                    static_cast<const char*>(params_.saved.scores) + row * kPanelRowBytes, landed, bytes);
    }
    landed.arrive();
  }

  /// Each warp loads one tile.
  ATTNKIT_DEVICE void load_rows(const ListWork& work) const {
    const int warp = uniform(threadIdx.x / kWarpSize), term = warp / 2, tile = warp % 2;
    if (term < terms_ && tile < tiles_per_term_) {
      const Rows& array = params_.terms[term].rows;
      const auto row_at = [&](int row) -> const Element* {
        const int head = first_head_ + tile * kWideRows + row;
        if (head >= work.rows) return nullptr;
        return array.at<const Element>(work.sequence, Axis::kQueries, work.token, work.head + head);
      };
      RowGather<Element>(row_at, array.columns).load_and_fence(shared_.rows[term][tile], column_);
    }
    __syncthreads();
  }

  ATTNKIT_DEVICE void multiply(Sums (&sums)[2], const WideTile<Element, kSlab>& rows, int depth,
                               int number) const {
    shared_.landed[number % kStages].wait(number / kStages % 2);
    const auto& scores = shared_.scores[number % kStages];
const auto sum_over = [&]<int kDepth>(int head) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        wgmma_add(sums[half], rows.template columns_within<64, kDepth>(64 * half, head),
                  scores.template columns_within<kKeysPerStep, kDepth>(0, head));
      }
      wgmma_wait<0>(sums[0], sums[1]);
    };
    if (depth == kWideRows) {
      sum_over.template operator()<kWideRows>(0);
    } else {
#pragma unroll 1
      for (int head = 0; head < depth; head += kDepthPerInstruction) {
        sum_over.template operator()<kDepthPerInstruction>(head);
      }
    }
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
      for_each_key(sums, slots, [&](int slot, float4 shares) {
        float* at = own + std::int64_t{slot} * to.width;
        if (slot >= 0 && is_whole) atomicAdd(reinterpret_cast<float4*>(at), shares);
        if (slot >= 0 && !is_whole) atomicAdd(reinterpret_cast<float2*>(at), {shares.x, shares.y});
      });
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
  int list_, column_, first_head_;
  int tiles_per_term_, terms_;  // 1 or 2
};

template <class Element>
__global__ void __launch_bounds__(kThreadsPerGroup)
    scatter_kernel(const __grid_constant__ ScatterParams params) {
  auto& shared = initialised_shared_memory<typename Scatter<Element>::Shared>();
  pdl_wait();
  Scatter<Element>(params, shared).run();
}

template <DType kDType>
void launch_scatter(const ScatterParams& params, Queue& queue) {
  using Kernel = Scatter<ElementOf<kDType>>;
  const auto [slabs, head_blocks] = Kernel::Grid::of(params);
  queue.launch(scatter_kernel<ElementOf<kDType>>,
               {.blocks = std::int64_t{params.ranges} * params.lists.range.size() * head_blocks * slabs,
                .threads = kThreadsPerGroup,
                .shared_bytes = sizeof(typename Kernel::Shared),
                .pdl = true},
               params);
}

}  // namespace attnkit::gpu::sm90
