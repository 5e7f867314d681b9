// How the fp32 sums become dq. A kernel that only rounds them is bound by memory, which the main
// loop leaves idle. So a work's epilogue also rounds a slice of an earlier line, if that line is
// complete by then, and a last kernel rounds what is left. Nothing ever waits for a line.
#pragma once

#include "cuda/sm90/attention/query_sums.cuh"

namespace attnkit::gpu::sm90 {

/// Where the sums of a sequence lie. That takes divisions, which the consumers are spared.
template <int kQueries, int kDim>
struct SequenceSums {
  Sequence sequence;
  int first_tile, first_slab;

  ATTNKIT_DEVICE static SequenceSums of(const BackwardParams& params, const Sequence& sequence) {
    return {sequence, params.statistics.index_of(sequence, 0, 0),
            params.query_sums.slab_of(sequence, 0, 0)};
  }

  ATTNKIT_DEVICE TileSum& tile(const BackwardParams& params, int head, int row) const {
    return params.query_sums
        .tiles[first_tile + head * params.statistics.slots.count + row / kQueries];
  }

  ATTNKIT_DEVICE const RegisterImage<kDim>& slab(const BackwardParams& params, int head,
                                                 int row) const {
    const QuerySums& sums = params.query_sums;
    return reinterpret_cast<const RegisterImage<kDim>*>(
        sums.values)[first_slab + head * sums.slabs.count + row / kSlabRows];
  }
};

/// A warp's 16 rows of one head.
template <class Element, int kDim>
class SlabSum {
 public:
  /// Asks for everything at once, and waits for nothing.
  ATTNKIT_DEVICE void load(const BackwardParams& params, const auto& sums, int head, int row) {
    progress_ = __ldcg(&sums.tile(params, head, row).progress);
    rows_ = sums.slab(params, head, row).template read</*kStreams=*/true>();
  }

  ATTNKIT_DEVICE void store(const BackwardParams& params, const Sequence& sequence, int head,
                            int row) {
    if (progress_ == 0) rows_ = {};  // without a share it holds anything
    const float scale = params.workload.modifiers.scale;
    rows_ *= PerRow{scale, scale};
    store_result<Element>(rows_, params.dq, sequence, Axis::kQueries, row, head);
  }

 private:
  int progress_;
  Accumulator<kDim> rows_;
};

/// Carries each work's slice from the warp that deals to the consumers.
template <class Element, int kQueries, int kDim>
class EarlyRounding {
 public:
  Ring<1> ring;

  ATTNKIT_DEVICE void init(int warps) { ring.init(1, warps); }

  /// Once for each work that has steps, when it has few left.
  ATTNKIT_DEVICE void choose(const BackwardParams& params, int number, RingWriter<1>& writer) {
    const Slice slice = slice_for(params, number);
    writer.fill(0, [&](int, Mbarrier&) {
      slice_ = slice;
      if (slice.rows.size() == 0) return;
      tma_prefetch_bulk(
          &slice.sums.slab(params, slice.first_head, slice.rows.begin),
          ceil_div(min(slice.rows.size(), kRows), kSlabRows) * sizeof(RegisterImage<kDim>));
    });
  }

  /// For each consumer's warp and each work. The first sums arrive while `epilogue` runs.
  template <class Epilogue>
  ATTNKIT_DEVICE void round_beside(const BackwardParams& params, const Work& work, int steps,
                                   int warp, RingReader<1>& reader, Epilogue epilogue) const {
    // A stage that the work has not used has nothing to wait for.
    if (steps < kReportsOfAWork && work.sequence.q_len > 0 && warp == 0 && elect_one()) {
      atomicAdd(&params.query_sums.tiles[params.line_of(work)].reports, kReportsOfAWork - steps);
    }
    int head = 0, row = 0, end = 0;
    if (steps > 0) {
      reader.acquire();
      head = slice_.first_head, row = slice_.rows.begin + warp * kSlabRows, end = slice_.rows.end;
    }
    SlabSum<Element, kDim> sum{};
    if (row < end) sum.load(params, slice_.sums, head, row);
    epilogue();
#pragma unroll 1
    while (row < end) {
      sum.store(params, slice_.sums.sequence, head, row);
      slice_.sums.tile(params, head, row).is_rounded = 1;
      if (++head == slice_.first_head + params.workload.heads_per_work) {
        head = slice_.first_head, row += kRows;
      }
      if (row < end) sum.load(params, slice_.sums, head, row);
    }
    if (steps > 0) reader.release();
  }

 private:
  using Sums = SequenceSums<kQueries, kDim>;
  static constexpr int kRows = kBackwardKeptRows;

  /// Whole tiles of the queries of a line's heads.
  struct Slice {
    Sums sums;
    int first_head;
    Range rows;
  };

  /// A line's queries are shared out among its works as its keys are.
  ATTNKIT_DEVICE static Slice slice_for(const BackwardParams& params, int number) {
    const Workload& workload = params.workload;
    const QuerySums& sums = params.query_sums;
    if (sums.rounding_lag == 0 || number < sums.rounding_lag) return {};
    const Work earlier = workload.schedule.work(workload.sequences, number - sums.rounding_lag);
    const Sequence& sequence = earlier.sequence;
    const int works = ceil_div(sequence.k_len, kRows);
    const int rows = round_up(ceil_div(sequence.q_len, works), kRows);
    const int first = earlier.first / kRows * rows;
    if (first >= sequence.q_len ||
        load_acquire(&sums.tiles[params.line_of(earlier)].reports) < works * kReportsOfAWork) {
      return {};
    }
    return {Sums::of(params, sequence),
            workload.first_head(earlier),
            {first, min(first + rows, sequence.q_len)}};
  }

  Slice slice_;
};

template <class Element, int kQueries, int kDim>
__global__ void __launch_bounds__(kQueries / kSlabRows * kWarpSize)
    round_query_sums(const __grid_constant__ BackwardParams params) {
  pdl_wait();
  const TileSlots& slots = params.statistics.slots;
  const SequenceTable& sequences = params.workload.sequences;
  // Last first: those sums are still in L2.
  const int index = gridDim.x - 1 - blockIdx.x, head = index / slots.count;
  if (sequences.has_no_tiles() || params.query_sums.tiles[index].is_rounded != 0) return;
  const auto [sequence, first] = slots.find(sequences, index % slots.count);
  const int row = first + threadIdx.x / kWarpSize * kSlabRows;
  if (row >= sequence.q_len) return;
  SlabSum<Element, kDim> sum;
  sum.load(params, SequenceSums<kQueries, kDim>::of(params, sequence), head, row);
  sum.store(params, sequence, head, row);
}

template <class Element, int kQueries, int kDim>
void launch_rounding(const BackwardParams& params, Queue& queue) {
  const Workload& workload = params.workload;
  const std::int64_t heads =
      (workload.schedule.heads >> workload.part_bits) * workload.heads_per_work;
  queue.launch(round_query_sums<Element, kQueries, kDim>,
               {.blocks = heads * params.statistics.slots.count,
                .threads = kQueries / kSlabRows * kWarpSize,
                .pdl = true},
               params);
}

}  // namespace attnkit::gpu::sm90
