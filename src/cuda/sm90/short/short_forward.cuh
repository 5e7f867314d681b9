// The forward over few keys, which all lie in shared memory. Each warp takes slabs of queries.
#pragma once

#include "cuda/sm90/short/slab.cuh"
#include "cuda/softmax/epilogue.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, int kDim, Features kFeatures>
struct ShortForward {
  using Rows = Slab<Element, kDim>;

  /// Keys of one step, while so many are left.
  static constexpr int kStepKeys = 64;

  const ShortForwardParams& params;
  Work work;
  Rows* k = &shared_memory<Rows>();
  Rows* v = k + params.limit / kSlabRows;
  Rows* q = v + params.limit / kSlabRows;

  static int shared_bytes(const ShortForwardParams& params) {
    return (2 * params.limit / kSlabRows + params.query_slabs) * sizeof(Rows) +
           kMostShortWarps * sizeof(Mbarrier);
  }

  /// Calls `visit(slab, row)` for the warp's share of so many rows.
  template <class Visit>
  ATTNKIT_DEVICE static void for_own_slabs(int rows, Visit visit) {
#pragma unroll 1
    for (int slab = uniform(threadIdx.x / kWarpSize); slab * kSlabRows < rows;
         slab += blockDim.x / kWarpSize) {
      visit(slab, slab * kSlabRows);
    }
  }

  ATTNKIT_DEVICE int queries() const {
    return min(work.sequence.q_len - work.first, params.query_slabs * kSlabRows);
  }

  ATTNKIT_DEVICE void load() const {
    const Sequence& sequence = work.sequence;
    const int kv_head = work.head / params.workload.group;
    WarpLoads loads(reinterpret_cast<Mbarrier*>(q + params.query_slabs)[threadIdx.x / kWarpSize]);
    for_own_slabs(queries(), [&](int slab, int row) {
      loads.start({params.q, sequence, Axis::kQueries, work.head}, q[slab], work.first + row);
    });
    for_own_slabs(sequence.k_len, [&](int slab, int key) {
      loads.start({params.k, sequence, Axis::kKeys, kv_head}, k[slab], key);
      loads.start({params.v, sequence, Axis::kKeys, kv_head}, v[slab], key);
    });
    loads.wait();
    for_own_slabs(sequence.k_len, [&](int slab, int key) {
      UnseenKeys<kSlabRows, kFeatures>(params.workload, sequence, work.head, key).clear(v[slab]);
    });
    __syncthreads();
  }

  ATTNKIT_DEVICE void attend(Rows& rows, int first_row) const {
    const Workload& workload = params.workload;
    const HeadModifiers<Element, kFeatures> modifiers(workload.modifiers, work.sequence, work.head);
    const SlabKeys keys = SlabKeys::of<kFeatures>(workload, work.sequence, first_row);
    const int begin = keys.any.begin / kStepKeys * kStepKeys;
    const auto queries = rows.load_rows(0);
    OnlineSoftmax softmax(workload.modifiers.unit);
    Accumulator<kDim> out{};

    const auto step = [&]<int kKeys>(Accumulator<kKeys> scores, int first_key) {
      const ScoreTile<Axis::kQueries> tile{work.sequence, work.head, first_row, first_key};
      const int slab = first_key / kSlabRows;
#pragma unroll
      for (int at = 0; at < kKeys / kSlabRows; ++at) {
        // S = Q Kᵀ
        add_times_rows(scores.template columns<kSlabRows>(at * kSlabRows), queries, k[slab + at]);
      }
      modifiers.apply(scores, tile);
      if (keys.hides_some(first_key, kKeys))
        visibility_of<kKeys, kFeatures>(workload, tile).apply(scores);
      const PerRow rescale = softmax.absorb(scores);
      modifiers.drop(scores, tile);
      if (first_key != begin) out *= rescale;
      auto weights = narrow<Element>(scores);
#pragma unroll
      for (int at = 0; at < kKeys / kSlabRows; ++at) {
        // O += P V
        add_times(out, weights.template columns<kSlabRows>(at * kSlabRows), v[slab + at]);
      }
    };
    int key = begin;
#pragma unroll 1
    for (; key + kStepKeys - kSlabRows < keys.any.end; key += kStepKeys)
      step(Accumulator<kStepKeys>{}, key);
#pragma unroll 1
    for (; key < keys.any.end; key += kSlabRows) step(Accumulator<kSlabRows>{}, key);

    forward_epilogue<kFeatures>(out, softmax, params, work, first_row, [&] {
      TmaRows(params.out, work.sequence, Axis::kQueries, work.head)
          .store_async<false>(narrow<Element>(out), rows, 0, first_row);
    });
  }
};

template <class Element, int kDim, Features kFeatures>
__global__ void __launch_bounds__(kMostShortWarps* kWarpSize, short_blocks(kDim))
    short_forward_kernel(const __grid_constant__ ShortForwardParams params) {
  pdl_wait();
  const SequenceTable& sequences = params.workload.sequences;
  const int block = blockIdx.x, line = block / params.query_blocks;
  const Work work{sequences[line / params.heads], line % params.heads,
                  block % params.query_blocks * params.query_slabs * kSlabRows};
  if (!params.workload.is_wanted() || work.sequence.q_len == 0) return;
  if (sequences.packed != nullptr && longer_side(work.sequence) > params.limit) return;

  const ShortForward<Element, kDim, kFeatures> forward{params, work};
  forward.load();
  forward.for_own_slabs(forward.queries(), [&](int slab, int row) {
    forward.attend(forward.q[slab], work.first + row);
  });
  tma_store_wait_read();
}

template <DType kDType, int kDim>
void launch_short_forward(const ShortForwardParams& params, Queue& queue) {
  using Element = ElementOf<kDType>;
  const int warps = ceil_div(params.query_slabs, ceil_div(params.query_slabs, kMostShortWarps));
  with_short_variant(params.workload, [&](auto features) {
    queue.launch(short_forward_kernel<Element, kDim, features()>,
                 {.blocks = std::int64_t{params.workload.sequences.count} * params.heads *
                            params.query_blocks,
                  .threads = warps * kWarpSize,
                  .shared_bytes = ShortForward<Element, kDim, features()>::shared_bytes(params),
                  .pdl = true,
                  .most_shared_bytes = kMostSharedBytes},
                 params);
  });
}

}  // namespace attnkit::gpu::sm90
