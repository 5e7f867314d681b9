// The frame of the kernels that take spans: two warpgroups of workers, and warps that load for
// them.
#pragma once

#include "cuda/sm90/linear/span_block.cuh"

namespace attnkit::gpu::sm90 {

template <class Block>
ATTNKIT_DEVICE void store_span_gradients(const Block& block, const Piece& span) {
  auto& shared = block.shared;
  const auto rows = [&](const TensorMap& array) { return rows_of(array, span, span.head); };
#pragma unroll 1
  for (int chunk = 0; chunk < Block::kChunks; ++chunk) {
    const int first = span.tokens.begin + chunk * kChunkTokens;
    rows(block.params.dq).store_tile_async(shared.q[chunk], 0, first, 0);
    rows(block.params.dk).store_tile_async(shared.k[chunk], 0, first, 0);
  }
  if constexpr (Block::kChannels) {
    const linear::TokenValues& d_log_gate = block.plan.d_log_gate;
    if (d_log_gate.exist()) {
      shared.own.levels.store_async(rows(block.params.d_gates), d_log_gate.dtype,
                                    span.tokens.begin);
    }
  }
  tma_store_wait_read();
}

template <class Block>
ATTNKIT_DEVICE void move_span_keys(const Block& block) {
  auto& shared = block.shared;
  const UpdateRule& rule = block.plan.rule;
  RingWriter stages(shared.keys);
  block.for_each_span([&](const Piece& span) {
    const TmaRows q = rows_of(block.params.q, span, block.plan.key_head(span)),
                  k = rows_of(block.params.k, span, block.plan.key_head(span));
    int bytes = sizeof(shared.q) + sizeof(shared.k);
    if constexpr (Block::kChannels) bytes += shared.own.levels.bytes(rule);
    stages.fill(bytes, [&](int, Mbarrier& done) {
#pragma unroll 1
      for (int chunk = 0; chunk < Block::kChunks; ++chunk) {
        const int first = span.tokens.begin + chunk * kChunkTokens;
        k.load_async(shared.k[chunk], first, done);
        q.load_async(shared.q[chunk], first, done);
      }
      if constexpr (Block::kChannels) {
        shared.own.levels.load_async(rows_of(block.params.gates, span, span.head), rule,
                                     span.tokens.begin, done);
      }
    });
    stages.acquire();
    if (elect_one()) store_span_gradients(block, span);
  });
}

template <class Block>
ATTNKIT_DEVICE auto units_of_slab(const linear::GradientPlan& plan, const Piece& span, int head,
                                  int column) {
  const auto snapshot = [&](bool reverse) {
    const linear::Snapshots& snapshots = reverse ? plan.d_states : plan.states;
    if (snapshots.entering(span.sequence, span.tokens, reverse) < 0) return 1.0F;
    const int first = reverse ? (span.tokens.end - 1) & -kChunkTokens : span.tokens.begin;
    return (reverse ? plan.d_units : plan.units).at(span.sequence, first, head, column).snapshot;
  };
  typename Block::SlabUnits units{snapshot(false), snapshot(true)};
#pragma unroll
  for (int chunk = 0; chunk < Block::kChunks; ++chunk) {
    const int first = span.tokens.begin + chunk * kChunkTokens;
    const bool is_stored = plan.rule.is_delta() && first < span.tokens.end;
    units.residuals[chunk] =
        is_stored ? plan.units.at(span.sequence, first, head, column).output : 1;
    units.dv[chunk] = is_stored ? plan.d_units.at(span.sequence, first, head, column).output : 1;
  }
  return units;
}

template <class Block>
ATTNKIT_DEVICE void load_slabs(const Block& block) {
  using Slab = typename Block::Slab;
  const SpanParams& params = block.params;
  const linear::GradientPlan& plan = block.plan;
  const bool is_delta = plan.rule.is_delta();
  RingWriter stages(block.shared.slab_ring);
  block.for_each_span([&](const Piece& span) {
    block.for_each_head(span, [&](int head) {
      // Snapshot -1 is out of bounds, and so reads as zeros.
      const auto snapshot = [&](const TensorMap& array, const linear::Snapshots& of, bool reverse) {
        return TmaRows(array, {of.entering(span.sequence, span.tokens, reverse)}, Axis::kQueries,
                       head);
      };
#pragma unroll 1
      for (int column = 0; column < plan.v_dim; column += kSlabColumns) {
        if constexpr (kNeedsUnits<typename Block::Element>) {
          const auto units = units_of_slab<Block>(plan, span, head, column);
          const int stage = stages.acquire();
          if (lane_index() == 0) block.shared.units[stage] = units;
        }
        stages.fill(
            sizeof(Slab) - (is_delta ? 0 : sizeof(Slab::values[kEraser])),
            [&](int stage, Mbarrier& done) {
              Slab& to = block.shared.slabs[stage];
              snapshot(params.states, plan.states, false).load_async(to.state, column, done);
#pragma unroll 1
              for (int chunk = 0; chunk < Block::kChunks; ++chunk) {
                const auto load = [&](const TensorMap& array, Role role) {
                  rows_of(array, span, head)
                      .load_async(to.values[role][chunk], span.tokens.begin + chunk * kChunkTokens,
                                  done, column);
                };
                load(params.d_out, kQuery), load(params.residuals, kWriter);
                if (is_delta) load(params.dv, kEraser);
              }
              snapshot(params.d_states, plan.d_states, true).load_async(to.d_state, column, done);
            });
      }
    });
  });
}

/// A lane has a few neighbouring tokens.
template <class Block>
ATTNKIT_DEVICE void prepare_span_factors(const Block& block) {
  constexpr int kTokens = Block::kChunks * kChunkTokens / kWarpSize;
  const linear::GradientPlan& plan = block.plan;
  const UpdateRule& rule = plan.rule;
  auto& shared = block.shared;
  RingWriter stages(shared.factors);
  block.claim_spans([&](const Piece& span) {
    block.for_each_head(span, [&](int head) {
      const int own = unhoisted(lane_index()) * kTokens, first = span.tokens.begin + own;
      const auto fetch = [&](const linear::TokenValues& array, Fetched(&to)[kTokens]) {
        const linear::Line line = array.along_tokens(span.sequence, head);
#pragma unroll
        for (int i = 0; i < kTokens; ++i) to[i] = line.fetch(first + i);
      };
      Fetched betas[kTokens], gates[kTokens];
      fetch(rule.beta, betas);
      float levels[kTokens] = {}, before = 0.0F;
      if constexpr (!Block::kChannels) {
        fetch(rule.log_gate, gates);
        const float slope = rule.slope(head);
        float sum = 0.0F;
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
          levels[i] = sum += kLog2E * UpdateRule::log_decay(rule.log_gate.value(gates[i]), slope,
                                                            first + i < span.tokens.end);
        }
        const float through_last_lane = __shfl_up_sync(kAllLanes, sum_through_lane(sum), 1);
        if (lane_index() > 0) before = through_last_lane;
      }
      float2 norms[kTokens];
      const linear::TokenValues& stored = plan.inverse_norms;
      const float* pair = static_cast<const float*>(stored.rows.data) +
                          stored.offset(span.sequence, first, plan.key_head(span));
#pragma unroll
      for (int i = 0; i < kTokens; ++i, pair += stored.rows.row_stride) {
        norms[i] = {1.0F, 1.0F};
        if (rule.normalizes && first + i < span.tokens.end)
          norms[i] = *reinterpret_cast<const float2*>(pair);
      }

      stages.acquire();
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const int chunk = own / kChunkTokens, at = own % kChunkTokens + i;
        const float beta = rule.strength(betas[i]), of_k = norms[i].y, written = beta * of_k;
        shared.level[chunk].of[at] = before + levels[i];
        shared.of_roles[kQuery][chunk].of[at] = rule.scale * norms[i].x;
        shared.of_roles[kEraser][chunk].of[at] =
            UpdateRule::stored_share(beta) == beta ? -of_k : -written;
        shared.of_roles[kWriter][chunk].of[at] = written;
      }
      if (lane_index() == 0) shared.span = {span.sequence, head, span.tokens};
      stages.publish();
    });
  });
  stages.acquire();
  if (lane_index() == 0) shared.span.exists = false;
  stages.publish();
}

/// `Worker<kDelta>` does the work, and its `assist` has the loader's spare warp.
template <class Block, template <class, bool> class Worker>
__global__ void __launch_bounds__(kSpanThreads, 1)
    span_kernel(const __grid_constant__ SpanParams params) {
  constexpr int kWorkerRegisters = 232, kLoaderRegisters = 40;
  static_assert(kSpanWorkers * kWorkerRegisters + kLoaderRegisters ==
                registers_to_share(kSpanThreads));
  const Block block{params, params.plan, initialised_shared_memory<typename Block::Shared>()};
  const Seat seat = Seat::of_this_warp();
  if (seat.group < kSpanWorkers) {
    setmaxnreg_inc<kWorkerRegisters>();
    params.plan.rule.is_delta() ? Worker<Block, true>(block, seat).run()
                                : Worker<Block, false>(block, seat).run();
  } else {
    setmaxnreg_dec<kLoaderRegisters>();
    if (seat.warp == 0) return move_span_keys(block);
    if (seat.warp == 1) return load_slabs(block);
    if (seat.warp == 2) return prepare_span_factors(block);
    Worker<Block, false>::assist(block);
  }
}

template <class Block, template <class, bool> class Worker>
void launch_spans(const SpanParams& params, Queue& queue) {
  static_assert(sizeof(typename Block::Shared) <= kMostSharedBytes);
  const auto blocks = min_of<std::int64_t>(params.plan.spans.count(), queue.info().multiprocessors);
  queue.launch(span_kernel<Block, Worker>, {blocks, kSpanThreads, sizeof(typename Block::Shared)},
               params);
}

}  // namespace attnkit::gpu::sm90
