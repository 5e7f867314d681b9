// What the two kernels share that make the gradients of q, k, beta and the gates, span by span. The
// formulas are those of sm90/linear/span_block.cuh.
#pragma once

#include "cuda/portable/linear/gates.cuh"
#include "cuda/portable/tile/thread_block.cuh"

namespace attnkit::gpu::portable {

/// The roles of a token: q reads with dO, k reads with dV in order to erase, and k writes Z.
enum Role : std::uint8_t { kQuery, kEraser, kWriter, kRoles };

/// One slab of one value head of a span, and where its arrays lie. It lives in shared memory.
struct Slab {
  int head, column;
  bool starts_head, ends_head, starts_span, ends_span;
  TokenRows q, k, dq, dk, values[kRoles], snapshots[2];
  HeadGates gates;
  const float* norms;

  /// Of a token's q and k.
  ATTNKIT_DEVICE float2 inverse_norms(const linear::GradientPlan& plan, int token) const {
    if (!plan.rule.normalizes || token >= q.tokens.end) return {1.0F, 1.0F};
    return __ldg(
        reinterpret_cast<const float2*>(norms + token * plan.inverse_norms.rows.row_stride));
  }

  /// The whole block calls it, and four of its warps share the work.
  ATTNKIT_DEVICE void find(const SpanParams& params, const linear::Piece& span, int own_head,
                           int own_column, int width) {
    const linear::GradientPlan& plan = params.plan;
    const auto rows = [&](const TokenArray& array, int of_head, int first) {
      return TokenRows::of(array, span.sequence, span.tokens, of_head, first);
    };
    // The rows of a snapshot are the state's columns.
    const auto snapshot = [&](const TokenArray& array, const linear::Snapshots& of, bool reverse) {
      const int index = of.entering(span.sequence, span.tokens, reverse);
      return TokenRows::of(array, {index}, {0, index >= 0 ? plan.v_dim : 0}, own_head);
    };
    const int warp = threadIdx.x / kWarpSize;
    if (lane_index() != 0) return;
    if (warp == 0) {
      q = rows(params.q, plan.key_head(span), 0), k = rows(params.k, plan.key_head(span), 0);
      dq = rows(params.dq, span.head, 0), dk = rows(params.dk, span.head, 0);
    } else if (warp == 1) {
      values[kQuery] = rows(params.d_out, own_head, own_column);
      values[kEraser] = rows(params.dv, own_head, own_column);
      values[kWriter] = rows(params.residuals, own_head, own_column);
    } else if (warp == 2) {
      snapshots[0] = snapshot(params.states, plan.states, false);
      snapshots[1] = snapshot(params.d_states, plan.d_states, true);
      norms =
          plan.inverse_norms.rows.at<float>(span.sequence, Axis::kQueries, 0, plan.key_head(span));
    } else if (warp == 3) {
      gates = HeadGates::of(plan.rule, span, own_head);
      head = own_head, column = own_column;
      starts_head = own_column == 0, ends_head = own_column + width >= plan.v_dim;
      starts_span = starts_head && own_head == plan.value_heads(span).begin;
      ends_span = ends_head && own_head + 1 == plan.value_heads(span).end;
    }
  }
};

/// What makes dv of the reverse scan's result: see `stored_share`.
ATTNKIT_DEVICE float lacking_share(float beta) {
  return linear::UpdateRule::stored_share(beta) == beta ? 1.0F : beta;
}

/// Does so for a warp's 16 tokens, from `row` of the tile and token `first` on, once that result
/// has been read for the last time.
template <Precision kPrecision, int kRows, int kColumns>
ATTNKIT_DEVICE void complete_dv(const TokenTile<kPrecision, kRows, kColumns>& stored, int row,
                                const TokenRows& dv, int first, PerRow lacking) {
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const float factor = half == 0 ? lacking.of[0] : lacking.of[1];
#pragma unroll 1
    for (int column = 4 * thread_column(); factor != 1.0F && column < kColumns; column += 32) {
      dv.write<kPrecision == Precision::kBFloat16>(
          stored.run(row + row_in_square(half), column) * factor, first + row_in_square(half),
          column);
    }
  }
}

/// A warp adds up the gradients of a head's gates, from that of the span's first token on.
/// `change_at(token within the span)` says by how much the next one's exceeds its.
template <class ChangeAt>
ATTNKIT_DEVICE void write_gate_gradients(const linear::GradientPlan& plan,
                                         const linear::Piece& span, const Slab& slab,
                                         float gradient, ChangeAt change_at) {
#pragma unroll 1
  for (int first = 0; first < span.tokens.size(); first += kWarpSize) {
    const int at = first + lane_index(), token = span.tokens.begin + at;
    const linear::Fetched gate = slab.gates.gates.fetch(token);
    gradient += sum_through_lane(at > 0 && token < span.tokens.end ? change_at(at - 1) : 0.0F);
    const float log_decay = plan.rule.bounded(plan.rule.log_gate.value(gate) - slab.gates.slope);
    plan.write_gate_gradient(gradient, log_decay, span.sequence, token, slab.head);
    gradient = __shfl_sync(kAllLanes, gradient, kWarpSize - 1);
  }
}

/// Takes a gradient back through the normalisation of `input`, and writes it.
template <int kThreads, Precision kPrecision, int kRows, int kDim>
ATTNKIT_DEVICE void finish_rows(const TokenTile<kPrecision, kRows, kDim>& gradient,
                                const TokenTile<kPrecision, kRows, kDim>& input,
                                const TokenRows& to, int first, const linear::UpdateRule& rule) {
  if (!rule.normalizes) return gradient.template store<kThreads>(to, first);
  gradient.template for_each_run<kThreads>([&](int row, int column) {
    constexpr int kLanes = kDim / Run::kLength;
    Run terms = gradient.run(row, column);
    const Run elements = input.run(row, column);
    float along = 0.0F, squares = 0.0F;
#pragma unroll
    for (int i = 0; i < Run::kLength; ++i) {
      along = fmaf(terms.values[i], elements.values[i], along);
      squares = fmaf(elements.values[i], elements.values[i], squares);
    }
    const float norm = linear::inverse_norm(sum_over<kLanes>(squares));
    along = sum_over<kLanes>(along) * norm * norm;
#pragma unroll
    for (int i = 0; i < Run::kLength; ++i) terms.values[i] -= along * elements.values[i];
    to.write<kPrecision == Precision::kBFloat16>(terms, first + row, column);
  });
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocks)
    span_kernel(const __grid_constant__ SpanParams params) {
  auto& shared = shared_memory<typename Kernel::Shared>();
  const auto total = static_cast<int>(params.plan.spans.count());
  // The very last claim sets the counter back to 0.
  const auto claim = [&] {
    return atomicInc(reinterpret_cast<unsigned*>(params.next_span), total + gridDim.x - 1);
  };
  for (int number; (number = for_whole_block(claim)) < total;) {
    if (threadIdx.x == 0) shared.span = params.plan.spans[number];
    __syncthreads();
    if (shared.span.exists && shared.span.tokens.size() > 0) Kernel(params, shared).run();
  }
}

template <class Kernel>
std::int64_t resident_spans(const linear::GradientPlan& plan, const Queue& queue) {
  return min_of<std::int64_t>(plan.spans.count(), queue.info().multiprocessors * Kernel::kBlocks);
}

template <class Kernel>
void launch_spans(SpanParams params, std::int64_t blocks, Queue& queue) {
  params.next_span = queue.counters(1);
  queue.launch(span_kernel<Kernel>,
               {blocks, Kernel::kThreads, shared_bytes<typename Kernel::Shared>()}, params);
}

}  // namespace attnkit::gpu::portable
