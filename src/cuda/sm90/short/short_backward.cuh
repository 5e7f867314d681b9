// The whole backward of a short sequence in one block, with no scratch memory. Each warp owns a
// slab of keys and one of queries, and does three things for each query head:
//   the statistics of its queries;
//   dv += P · d_out and dk += dS · q for its keys, which leaves each dS with the owner of its
//   queries; dq = dS · k for its queries.
#pragma once

#include "cuda/sm90/short/slab.cuh"
#include "cuda/softmax/gradient.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, int kDim, Features kFeatures>
struct ShortBackward {
  using Rows = Slab<Element, kDim>;
  using Block = RegisterOperand<Element, kSlabRows>;

  struct Slabs {
    Rows q, k, v, d_out;
    union {
      Rows out;                                                      ///< and later dq
      uint4 ds[most_short_keys(kDim, true) / kSlabRows][kWarpSize];  ///< as operands, by their keys
    };
  };

  struct Notes {
    TileStatistics<kSlabRows> statistics;
    float maxima[kSlabRows];
    Mbarrier barrier;
  };

  const ShortBackwardParams& params;
  Sequence sequence;
  int warp = uniform(threadIdx.x / kWarpSize), first = warp * kSlabRows;
  Slabs* slabs = &shared_memory<Slabs>();
  Notes* notes = reinterpret_cast<Notes*>(slabs + blockDim.x / kWarpSize);

  /// `loads` brings the warp's out and d_out.
  ATTNKIT_DEVICE void note_statistics(int head, WarpLoads& loads) const {
    const int half = lane_index() % 2, at = thread_row() + 8 * half;
    const QueryStatistics row =
        params.saved.read(sequence, first + at, head, params.workload.modifiers.unit);
    loads.wait();
    auto products = widen(slabs[warp].out.load_rows(0));
    products *= widen(slabs[warp].d_out.load_rows(0));
    PerRow sums{};
    products.for_each([&](float product, int of, int) { sums.of[of] += product; });
    const float upper = sum_over<kLanesPerRow>(sums.of[0]),
                lower = sum_over<kLanesPerRow>(sums.of[1]);
    Notes& own = notes[warp];
    const int any_huge = __any_sync(kAllLanes, row.max != 0.0F);
    if (lane_index() % kLanesPerRow < 2) {
      own.statistics.lse[at] = row.lse;
      own.statistics.delta[at] = row.delta(half == 0 ? upper : lower);
      own.maxima[at] = row.max;
    }
    if (lane_index() == 0) own.statistics.maxima = {own.maxima, any_huge};
  }

  ATTNKIT_DEVICE void add_key_gradients(Accumulator<kDim>& dk, Accumulator<kDim>& dv,
                                        int head) const {
    const Workload& workload = params.workload;
    const HeadModifiers<Element, kFeatures> modifiers(workload.modifiers, sequence, head);
    RegisterOperand<Element, kDim> k, v;
    const auto read_keys = [&] { k = slabs[warp].k.load_rows(0), v = slabs[warp].v.load_rows(0); };
    if (kFeatures == Features::kPlain) read_keys();
#pragma unroll 1
    for (int slab = 0; slab * kSlabRows < sequence.q_len; ++slab) {
      const SlabKeys keys = SlabKeys::of<kFeatures>(workload, sequence, slab * kSlabRows);
      if (!keys.meets(first)) continue;
      // A mask's program and the modifiers need these registers in between.
      if (kFeatures != Features::kPlain) read_keys();
      Slabs& passing = slabs[slab];
      const ScoreTile<Axis::kKeys> tile{sequence, head, first, slab * kSlabRows};
      const StatisticsByColumn<kSlabRows> statistics{notes[slab].statistics};
      Accumulator<kSlabRows> weights{}, gradients{};
      add_times_rows(weights, k, passing.q);        // S = K Qᵀ
      add_times_rows(gradients, v, passing.d_out);  // dP = V dOᵀ
      const auto cap_slopes = modifiers.apply(weights, tile);
      if (keys.hides_some(first, kSlabRows))
        visibility_of<kSlabRows, kFeatures>(workload, tile).apply(weights);
      subtract_maxima(weights, statistics);
      to_weights(weights, workload.modifiers.unit, statistics);  // P = exp(S - lse)
      to_logit_gradients(gradients, weights, statistics, 0, tile,
                         modifiers);  // dS = P (dP - delta)
      gradients *= cap_slopes;
      const Block ds = narrow<Element>(gradients);
      add_times(dv, narrow<Element>(weights), passing.d_out);  // dV += P dO
      add_times(dk, ds, passing.q);                            // dK += dS Q
      passing.ds[warp][lane_index()] = {transpose_pairs(ds.pairs[0]), transpose_pairs(ds.pairs[2]),
                                        transpose_pairs(ds.pairs[1]), transpose_pairs(ds.pairs[3])};
    }
  }

  ATTNKIT_DEVICE void store_query_gradient(int head) const {
    const SlabKeys keys = SlabKeys::of<kFeatures>(params.workload, sequence, first);
    Accumulator<kDim> dq{};
#pragma unroll 2
    for (int slab = keys.any.begin / kSlabRows; slab * kSlabRows < keys.any.end; ++slab) {
      const uint4 ds = slabs[warp].ds[slab][lane_index()];
      add_times(dq, Block{ds.x, ds.y, ds.z, ds.w}, slabs[slab].k);  // dQ += dS K
    }
    store(dq, params.workload.modifiers.scale, {params.dq, sequence, Axis::kQueries, head},
          slabs[warp].out);
  }

  ATTNKIT_DEVICE void store(Accumulator<kDim>& gradient, float factor, const TmaRows& to,
                            Rows& by) const {
    gradient *= PerRow{factor, factor};
    to.store_async<false>(narrow<Element>(gradient), by, 0, first);
  }

  ATTNKIT_DEVICE void run(int bundle) const {
    const Workload& workload = params.workload;
    const int first_head = bundle * workload.heads_per_work, kv_head = first_head / workload.group;
    const bool has_queries = first < sequence.q_len, has_keys = first < sequence.k_len;
    Slabs& own = slabs[warp];
    WarpLoads loads(notes[warp].barrier);
    if (has_keys) {
      loads.start({params.k, sequence, Axis::kKeys, kv_head}, own.k, first);
      loads.start({params.v, sequence, Axis::kKeys, kv_head}, own.v, first);
    }
    Accumulator<kDim> dk{}, dv{};
#pragma unroll 1
    for (int head = first_head; head < first_head + workload.heads_per_work; ++head) {
      if (has_queries) {
        loads.start({params.q, sequence, Axis::kQueries, head}, own.q, first);
        loads.start({params.d_out, sequence, Axis::kQueries, head}, own.d_out, first);
        tma_store_wait_read();
        loads.start({params.out, sequence, Axis::kQueries, head}, own.out, first);
        note_statistics(head, loads);
      } else {
        loads.wait();
      }
      if (head == first_head) {
        const UnseenKeys<kSlabRows, kFeatures> unseen(workload, sequence, head, first);
        unseen.clear(own.k), unseen.clear(own.v);
      }
      __syncthreads();
      if (has_keys) add_key_gradients(dk, dv, head);
      __syncthreads();
      if (has_queries) store_query_gradient(head);
    }
    if (has_keys) {
      store(dk, workload.modifiers.scale, {params.dk, sequence, Axis::kKeys, bundle}, own.q);
      store(dv, workload.modifiers.dropout_rescale, {params.dv, sequence, Axis::kKeys, bundle},
            own.v);
    }
    tma_store_wait_read();
  }
};

template <class Element, int kDim, Features kFeatures>
__global__ void __launch_bounds__(kMostShortWarps* kWarpSize, short_blocks(kDim))
    short_backward_kernel(const __grid_constant__ ShortBackwardParams params) {
  pdl_wait();
  const int block = blockIdx.x;
  const Sequence sequence = params.workload.sequences[block / params.bundles];
  if (longer_side(sequence) > blockDim.x / kWarpSize * kSlabRows) return;
  ShortBackward<Element, kDim, kFeatures>{params, sequence}.run(block % params.bundles);
}

template <DType kDType, int kDim>
void launch_short_backward(int limit, const ShortBackwardParams& params, Queue& queue) {
  with_short_variant(params.workload, [&](auto features) {
    using Kernel = ShortBackward<ElementOf<kDType>, kDim, features()>;
    constexpr int kBytesForAWarp = sizeof(typename Kernel::Slabs) + sizeof(typename Kernel::Notes);
    const int warps = limit / kSlabRows;
    queue.launch(short_backward_kernel<ElementOf<kDType>, kDim, features()>,
                 {.blocks = std::int64_t{params.workload.sequences.count} * params.bundles,
                  .threads = warps * kWarpSize,
                  .shared_bytes = warps * kBytesForAWarp,
                  .pdl = true,
                  .most_shared_bytes = kMostSharedBytes},
                 params);
  });
}

}  // namespace attnkit::gpu::sm90
