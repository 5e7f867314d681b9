// The backward pass. A block keeps a tile of keys and values while the queries pass by, and forms
//   S = k · qᵀ   and   dP = v · d_outᵀ.
// Both have keys as rows, so P and dS feed  dv += P · d_out  and  dk += dS · q  from registers.
// The block's share of dq comes from dS in shared memory.
#pragma once

#include "cuda/portable/attention/bias.cuh"
#include "cuda/portable/attention/frame.cuh"
#include "cuda/portable/attention/query_sums.cuh"
#include "cuda/portable/tile/slices.cuh"
#include "cuda/softmax/gradient.cuh"

namespace attnkit::gpu::portable {

template <class Element, BackwardTuning kTuning, Features kFeatures>
class Backward {
  static constexpr int kWarps = kTuning.warps, kWarpKeys = kTuning.warp_keys;
  static constexpr int kDim = kTuning.dim, kKeys = kTuning.keys(), kQueries = kTuning.queries;
  static constexpr int kStrip = kQueries / kTuning.strips;
  static constexpr int kSlices = kTuning.slices, kSliceDim = kDim / kSlices;
  static_assert(kSlices == 1 || kTuning.strips == 1, "slices are added once between barriers");

  using KeptTile = SharedTile<Element, kKeys, kDim>;
  using Walk = TileWalk<Axis::kKeys, kKeys, kQueries, kFeatures>;

  struct Stage {
    SharedTile<Element, kQueries, kDim> q, d_out;
    Transposer<Element, kKeys, kQueries> ds;
    [[no_unique_address]] BiasSource<Element, kDim, kFeatures, kQueries, kKeys> bias;
    TileStatistics<kQueriesPerSlot> statistics;
  };

 public:
  using Params = BackwardParams;

  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr Tiling kTiling{.kept = Axis::kKeys,
                                  .kept_rows = kKeys,
                                  .blocks_per_multiprocessor = kTuning.blocks_per_multiprocessor(),
                                  .persistent = false};

  struct Shared {
    KeptTile k;
    Stage stages[kTuning.stages()];
    Maybe<!kTuning.holds_values, KeptTile> v;
    Maybe<(kSlices > 1), SliceAdder<kWarps, kSlices, kStrip, 2>> slices;
    Work work;
  };

  /// Blocks that wait for earlier works must know that those have started.
  ATTNKIT_DEVICE static int claim(const Params& params) {
    return is_ordered(params) ? atomicAdd(params.turns, 1) : blockIdx.x;
  }

  ATTNKIT_DEVICE static void run(const Params& params, Shared& shared, const Work& work) {
    Backward block{params, shared, work};
    const int heads = params.workload.heads_per_work;
    block.load_kept(work.head * heads / params.workload.group);
    for (int head = work.head * heads; head < (work.head + 1) * heads; ++head) {
      const Queries queries{{params.q, work.sequence, Axis::kQueries, head},
                            {params.d_out, work.sequence, Axis::kQueries, head},
                            head,
                            params.statistics.index_of(work.sequence, head, 0),
                            {params.workload.modifiers, work.sequence, head}};
      const Walk walk(params.workload, work, head);
      if constexpr (kTuning.stages() == 1) {
        block.take_in_one_stage(queries, walk);
      } else {
        block.take_in_two_stages(queries, walk);
      }
    }
    const ScoreModifiers& modifiers = params.workload.modifiers;
    block.write(params.dv, block.dv_,
                has_any(kFeatures, Features::kDropout) ? modifiers.dropout_rescale : 1.0F);
    block.write(params.dk, block.dk_, modifiers.scale);
  }

 private:
  using Statistics = StatisticsByColumn<kQueriesPerSlot>;
  using Gradient = Sums<kWarpKeys, kSliceDim>;
  template <bool kHeld>
  using Kept = std::conditional_t<kHeld, RegisterTile<Element, kWarpKeys, kSliceDim>,
                                  TileView<Element, kKeys>>;

  /// What passes by for one head.
  struct Queries {
    GlobalRows<Element> q, d_out;
    int head, first_slot;
    HeadModifiers<Element, kFeatures> modifiers;
  };

  ATTNKIT_DEVICE static bool is_ordered(const Params& params) {
    return kFeatures == Features::kGeneral && params.turns != nullptr;
  }

  ATTNKIT_DEVICE Backward(const Params& params, Shared& shared, const Work& work)
      : params_(params), shared_(shared), work_(work) {}

  /// The next queries load while dq is made.
  ATTNKIT_DEVICE void take_in_one_stage(const Queries& queries, const Walk& walk) {
    Stage& stage = shared_.stages[0];
    auto step = walk.start();
    load(stage, queries, step);
    await_tiles();
    while (step.exists()) {
      const auto next = walk.after(step);
      add_key_gradients(stage, queries, step);
      __syncthreads();
      load(stage, queries, next);
      add_query_share(stage, queries, step.first);
      await_tiles();
      step = next;
    }
  }

  /// A step's dq is made during the next. Half of the warps start with it and half end with it, so
  /// that one's exponentials and waits meet another's products.
  ATTNKIT_DEVICE void take_in_two_stages(const Queries& queries, const Walk& walk) {
    const bool starts_with_dq = warp_ < kWarps / 2;
    auto step = walk.start();
    load(shared_.stages[0], queries, step);
    await_tiles();
    for (int at = 0, previous = -1; step.exists() || previous >= 0; at ^= 1) {
      Stage &stage = shared_.stages[at], &other = shared_.stages[at ^ 1];
      const auto next = step.exists() ? walk.after(step) : step;
      load(other, queries, next);
      if (previous >= 0 && starts_with_dq) add_query_share(other, queries, previous);
      if (step.exists()) add_key_gradients(stage, queries, step);
      if (previous >= 0 && !starts_with_dq) add_query_share(other, queries, previous);
      await_tiles();
      previous = step.first;
      step = next;
    }
  }

  /// Also leaves dS in the stage.
  ATTNKIT_DEVICE void add_key_gradients(Stage& stage, const Queries& queries, PassingTile step) {
    const int first_in_slot = kQueries < kQueriesPerSlot ? step.first % kQueriesPerSlot : 0;
#pragma unroll 1
    for (int strip = 0; strip < kQueries; strip += kStrip) {
      const auto q = stage.q.view(strip, column()), d_out = stage.d_out.view(strip, column());
      Sums<kWarpKeys, kStrip> weights{}, gradients{};
      add_product_with_rows<kSliceDim, Terms::kTransposed>(weights, k_, q);  // S = K Qᵀ
      add_product_with_rows<kSliceDim>(gradients, v_, d_out);                // dP = V dOᵀ
      if constexpr (kSlices > 1) shared_.slices.add_up(warp_, weights, gradients);
      // Huge scores need the forward's bits, and in 16 bits that sums them in one go.
      const auto redo_if_huge = [&] {
        if (kSlices == 1 || kIsFloat<Element> || stage.statistics.maxima.exist == 0) [[likely]]
          return;
        weights = {};
        // Unrolled, it would make the main loop spill.
#pragma unroll 1
        for (int depth = 0; depth < kDim; depth += 16) {
          add_product_with_rows<16>(weights, shared_.k.view(key(), depth),
                                    stage.q.view(strip, depth));
        }
      };
      if (kFeatures == Features::kGeneral) redo_if_huge();
      const Statistics statistics{stage.statistics, first_in_slot + strip};
      const auto tile_of = [&](int part) {
        return ScoreTile<Axis::kKeys>{work_.sequence, queries.head,
                                      work_.first + key() + part * kRowsPerWarp,
                                      step.first + strip};
      };
      Sums<kWarpKeys, kStrip> cap_slopes;
      weights.for_each_part([&](auto& part, int index) {
        cap_slopes.parts[index] = queries.modifiers.apply(part, tile_of(index), [&](float factor) {
          stage.bias.add(part, factor, params_.workload.modifiers, tile_of(index),
                         key() + index * kRowsPerWarp, strip);
        });
      });
      // One branch for all three, as each keeps the products and the exponentials apart.
      if (step.partial | (stage.statistics.maxima.exist != 0)) [[unlikely]] {
        if (kFeatures != Features::kGeneral) redo_if_huge();
        weights.for_each_part([&](auto& part, int) { subtract_maxima(part, statistics); });
        hide<kFeatures>(weights, params_.workload, tile_of(0));
      }
      weights.for_each_part([&](auto& part, int index) {
        weigh(part, statistics);
        to_logit_gradients(gradients.parts[index], part, statistics, 0, tile_of(index),
                           queries.modifiers);
        if (queries.modifiers.has(Features::kSoftcap))
          gradients.parts[index] *= cap_slopes.parts[index];
      });

      const auto p = as_left_side<Element>(weights), ds = as_left_side<Element>(gradients);
      if (column() == 0) stage.ds.write(ds, key(), strip);
      add_product<kStrip>(dv_, p, d_out);  // dV += P dO
      add_product<kStrip>(dk_, ds, q);     // dK += dS Q
    }
  }

  /// Turns scores into weights. With floats, lse stays in base e, which spares it a rounding.
  ATTNKIT_DEVICE void weigh(Accumulator<kStrip>& scores, const Statistics& statistics) const {
    const float unit = params_.workload.modifiers.unit;
    if constexpr (kIsFloat<Element>) {
      scores.for_each([&](float& score, int half, int query) {
        score = fast_exp2(fmaf(score, unit, -statistics.lse(half, query)) * kLog2E);
      });
    } else {
      to_weights(scores, unit, statistics);
    }
  }

  /// Each warp makes a piece of the step's dq, 32 columns wide if the step has rows enough.
  ATTNKIT_DEVICE void add_query_share(const Stage& stage, const Queries& queries, int first) const {
    constexpr int kArea = kQueries * kDim / kWarps;
    constexpr int kRows = min_of(kQueries, kArea / 32), kColumns = kArea / kRows;
    const int down = warp_ / (kDim / kColumns) * kRows,
              right = warp_ % (kDim / kColumns) * kColumns;
    Sums<kRows, kColumns> share{};
    add_product<kKeys>(share, stage.ds.view(down), shared_.k.view(0, right));  // dQ = dSᵀ K
    const auto add = [&] {
      QuerySums<kDim>(params_.query_sums, queries.first_slot).add(share, first + down, right);
    };
    if (!is_ordered(params_)) return add();
    static_assert(kFeatures != Features::kGeneral ||
                  kQueriesPerSlot / kQueries * kWarps <= kTurnsPerSlot);
    in_turn(params_.turns + 1 + std::int64_t{queries.first_slot} * kTurnsPerSlot +
                first / kQueries * kWarps + warp_,
            Walk(params_.workload, work_, queries.head).turn(first), add);
  }

  ATTNKIT_DEVICE void load_kept(int kv_head) {
    const GlobalRows<Element> k(params_.k, work_.sequence, Axis::kKeys, kv_head);
    const GlobalRows<Element> v(params_.v, work_.sequence, Axis::kKeys, kv_head);
    const auto unseen = [&, sequence = work_.sequence](int key) {
      return params_.workload.template is_unseen<kFeatures>(sequence, kv_head, key);
    };
    shared_.k.template load<kThreads>(k, work_.first, unseen);
    if constexpr (kTuning.holds_keys) {
      k.read(k_, work_.first + key(), column(), unseen);
    } else {
      k_ = shared_.k.view(key(), column());
    }
    if constexpr (kTuning.holds_values) {
      v.read(v_, work_.first + key(), column(), unseen);
    } else {
      shared_.v.template load<kThreads>(v, work_.first, unseen);
      v_ = shared_.v.view(key(), column());
    }
  }

  ATTNKIT_DEVICE void load(Stage& stage, const Queries& queries, PassingTile step) const {
    if (!step.exists()) return;
    stage.q.template load<kThreads>(queries.q, step.first);
    stage.d_out.template load<kThreads>(queries.d_out, step.first);
    stage.bias.template load<kThreads>(params_.workload.modifiers, work_.sequence, queries.head,
                                       step.first, work_.first);

    if (threadIdx.x >= sizeof(stage.statistics) / sizeof(uint4)) return;
    const unsigned first = step.first;
    const auto& slot =
        params_.statistics.tile<kQueriesPerSlot>(queries.first_slot + first / kQueriesPerSlot);
    cp_async_or_zfill(reinterpret_cast<uint4*>(&stage.statistics) + threadIdx.x,
                      reinterpret_cast<const uint4*>(&slot) + threadIdx.x, true);
  }

  ATTNKIT_DEVICE void write(const Rows& array, Gradient& gradient, float factor) const {
    const GlobalRows<Element> rows(array, work_.sequence, Axis::kKeys, work_.head);
    gradient.for_each_part([&](auto& part, int index) {
      part *= PerRow{factor, factor};
      rows.write(part, work_.first + key() + index * kRowsPerWarp, column());
    });
  }

  /// Where the warp's part of the kept tile starts.
  ATTNKIT_DEVICE int key() const { return warp_ / kSlices * kWarpKeys; }
  ATTNKIT_DEVICE int column() const { return warp_ % kSlices * kSliceDim; }

  const Params& params_;
  Shared& shared_;
  const Work& work_;
  const int warp_ = uniform(threadIdx.x / kWarpSize);
  Kept<kTuning.holds_keys> k_;
  Kept<kTuning.holds_values> v_;
  Gradient dk_{}, dv_{};
};

template <class Element, BackwardTuning kTuning, Features kFeatures>
void launch_backward(const AttentionProblem& problem, BackwardParams& params, Queue& queue) {
  using Kernel = Backward<Element, kTuning, kFeatures>;
  Tiling tiling = Kernel::kTiling;
  tiling.ordered_sums = params.turns != nullptr;
  launch_tiles<Kernel>(problem, params, tiling, queue);
  const TileSlots& slots = params.statistics.slots;
  queue.launch(round_query_sums<Element, kTuning.dim>,
               {std::int64_t{slots.count} * problem.heads(), kRoundingThreads<kTuning.dim>},
               params.query_sums, slots, params.workload.sequences, params.dq,
               params.workload.modifiers.scale);
}

}  // namespace attnkit::gpu::portable
