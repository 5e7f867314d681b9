// The gradient of a bias, in a pass of its own: S and dP once more, and the sum of dS in registers.
// It has a fixed order and needs no atomics. The head dims pass by in panels, so one kernel takes
// them all.
#pragma once

#include "cuda/sm90/attention/persistent.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/softmax/bias_sums.cuh"
#include "cuda/softmax/gradient.cuh"

namespace attnkit::gpu::sm90 {

template <class Element, Features kFeatures>
struct BiasGradient {
  using Params = BiasGradientParams;
  using Scores = Accumulator<TiledBiasSums::kKeys>;

  static constexpr int kConsumers = 2, kConsumerRegisters = 216, kStages = 8;

  struct Panels {
    SharedTile<Element, TiledBiasSums::kQueries, kPanelColumns> of_queries;
    SharedTile<Element, TiledBiasSums::kKeys, kPanelColumns> of_keys;
  };

  /// What the consumers know of a term. One more, with a negative head, ends a tile.
  struct Term {
    union {
      TileStatistics<TiledBiasSums::kQueries> whole;
      TileStatistics<TiledBiasSums::kQueries / 2> halves[2];
    };
    Sequence sequence;
    int head, query, key, partial;
  };

  struct Shared {
    Panels panels[kStages];
    Term terms[kStages];
    Ring<kStages> of_panels, of_terms;

    ATTNKIT_DEVICE void init() {
      of_panels.init(1, kConsumers * kWarpsPerGroup);
      of_terms.init(1, kConsumers * kWarpsPerGroup);
    }
  };

  template <class Visit>
  ATTNKIT_DEVICE static void for_each_tile(const Params& params, Visit visit) {
    for (int number = blockIdx.x; number < params.plan.tiles(); number += gridDim.x) {
      visit(params.plan.tile(number));
    }
  }

  /// Two warps walk alike, as one alone could not keep up.
  ATTNKIT_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp > 1) return;
    RingWriter ring(warp == 0 ? shared.of_terms : shared.of_panels);
    for_each_tile(params, [&](const BiasTile& tile) {
      params.plan.for_each_term(
          tile, params.workload.sequences, params.workload.mask.program.band,
          [&](const Sequence& sequence, int head, int query, int key, bool partial) {
            if (warp == 1) return load_panels(params, shared, ring, sequence, head, query, key);
            const StatisticsTable& table = params.statistics;
            const std::int64_t index = table.index_of(sequence, head, query);
            ring.fill(sizeof(Term::halves), [&](int stage, Mbarrier& done) {
              Term& term = shared.terms[stage];
              // What lies past the tiles of these queries is still part of the table.
              tma_load_bulk(term.halves,
                            table.values + index * StatisticsTable::floats_per_tile(table.slots),
                            done);
              term.sequence = sequence, term.head = head, term.query = query, term.key = key,
              term.partial = partial;
            });
          });
      if (warp == 0) ring.fill(0, [&](int stage, Mbarrier&) { shared.terms[stage].head = -1; });
    });
  }

  ATTNKIT_DEVICE static void load_panels(const Params& params, Shared& shared,
                                         RingWriter<kStages>& ring, const Sequence& sequence,
                                         int head, int query, int key) {
#pragma unroll
    for (const Params::Product& product : params.products) {
      const TmaRows queries(product.of_queries, sequence, Axis::kQueries, head);
      const TmaRows keys(product.of_keys, sequence, Axis::kKeys, head / params.workload.group);
#pragma unroll 1
      for (int column = 0; column < product.depth; column += kPanelColumns) {
        ring.fill(sizeof(Panels), [&](int stage, Mbarrier& done) {
          queries.load_async(shared.panels[stage].of_queries, query, done, column);
          keys.load_async(shared.panels[stage].of_keys, key, done, column);
        });
      }
    }
  }

  ATTNKIT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    const Workload& workload = params.workload;
    const int warp_row = warp * kRowsPerWarp;
    RingReader ring(shared.of_panels), terms(shared.of_terms);
    const auto multiply = [&](int depth) {
      Scores product{};
#pragma unroll 1
      for (; depth > 0; depth -= kPanelColumns) {
        const Panels& panels = shared.panels[ring.acquire()];
        wgmma_add(product, panels.of_queries.template rows<64>(warp / kWarpsPerGroup * 64),
                  panels.of_keys.rows());
        wgmma_wait<0>(product);
        ring.release();
      }
      return product;
    };

    for_each_tile(params, [&](const BiasTile& own) {
      Scores bias = read_bias<Element>(workload.modifiers.bias, params.plan, own, warp_row), sums{};

      for (; shared.terms[terms.acquire()].head >= 0; terms.release()) {
        const Term& term = shared.terms[terms.stage()];
        const Sequence& sequence = term.sequence;
        const ScoreTile<Axis::kQueries> tile{sequence, term.head, term.query + warp_row, term.key};
        const StatisticsByRow statistics = statistics_of(params, term, warp_row);
        const HeadModifiers<Element, kFeatures> modifiers(workload.modifiers, sequence, tile.head);
        Scores weights = multiply(params.products[0].depth);    // S = Q Kᵀ
        Scores gradients = multiply(params.products[1].depth);  // dP = dO Vᵀ
        add_bias_term<kFeatures>(sums, weights, gradients, bias, workload, modifiers, statistics,
                                 tile, term.partial != 0);
      }
      terms.release();

      store_bias_sums<Element>(sums, params.sums, params.plan, own, warp_row);
    });
  }

  ATTNKIT_DEVICE static StatisticsByRow statistics_of(const Params& params, const Term& term,
                                                      int row) {
    constexpr int kHalf = TiledBiasSums::kQueries / 2;
    if (term.query + row >= term.sequence.q_len) return {};
    if (params.statistics.slots.tile_rows > kHalf) return {term.whole, row};
    return {term.halves[row / kHalf], row % kHalf};
  }
};

template <DType kDType>
void launch_bias_gradient(const BiasGradientParams& params, Queue& queue) {
  const bool alone = is_within(params.workload.modifiers.features, kAnyBias);
  with_constant<Features::kBias, Features::kGeneral>(
      alone ? Features::kBias : Features::kGeneral, [&](auto features) {
        using Kernel = BiasGradient<ElementOf<kDType>, features()>;
        queue.launch(persistent_kernel<Kernel>,
                     {.blocks = params.blocks,
                      .threads = (Kernel::kConsumers + 1) * kThreadsPerGroup,
                      .shared_bytes = sizeof(typename Kernel::Shared)},
                     params);
      });
}

}  // namespace attnkit::gpu::sm90
