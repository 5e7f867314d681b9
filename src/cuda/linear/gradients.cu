// The gradients of q, k, beta and the gates, token by token in fp32, for any dtype, dims and GPU.
//
// Given what was written and dv, the rows of a state do not interact. So a thread takes one channel
// through a span, 32 columns at a time: forwards with the state, and backwards with its gradient.
#include "cuda/linear/kernels.h"
#include "cuda/linear/retention.cuh"

namespace attnkit::gpu::linear {
namespace {

constexpr int kColumns = kWarpSize, kBatch = 32;

/// What a thread adds up for one token.
struct Sums {
  float dq, dk;  ///< of the normalised q and k
  float d_gate;  ///< first, by how much it exceeds the next token's
};

struct GradientParams {
  GradientPlan plan;
  TokenValues q, k, d_out, residuals, dq, dk;
  Sums* sums;  ///< [blocks, tokens_per_block, threads]
  int tokens_per_block;
};

struct Shared {
  struct alignas(16) Token {
    float d_out[kColumns], written[kColumns], dv[kColumns];  ///< d_out is scaled
    float q_norm, k_norm;
    float own;  ///< d_out · written, which no gate affects
  };

  Token batch[kBatch];
  float d_beta[kRecurrenceSpan];
};

class SpanGradients {
 public:
  ATTNKIT_DEVICE SpanGradients(const GradientParams& params, const Piece& span, Shared& shared)
      : params_(params), plan_(params.plan), span_(span), shared_(shared) {}

  ATTNKIT_DEVICE void run() {
    const int length = span_.tokens.size();
    for (int at = 0; at < length; ++at) sums(at, threadIdx.x) = {};
    const Range heads = plan_.value_heads(span_);
    for (head_ = heads.begin; head_ < heads.end; ++head_) {
      for (int at = 0; at < length; ++at) sums(at, threadIdx.x).d_gate = 0.0F;
      float d_gate = 0.0F;
      for (column_ = 0; column_ < plan_.v_dim; column_ += kColumns) d_gate += sweep_both_ways();
      for (int at = length - 1; at >= 0; --at) {
        d_gate = sums(at, threadIdx.x).d_gate += d_gate;
      }
      for_each_token_by_warps([&](int at) { write_head(at); });
    }
    for_each_token_by_warps([&](int at) {
      write_row(params_.dq, params_.q, &Sums::dq, at, 0);
      write_row(params_.dk, params_.k, &Sums::dk, at, 1);
    });
  }

 private:
  struct Channel {
    float q, k;
    Retention kept;
  };

  ATTNKIT_DEVICE Sums& sums(int at, int channel) const {
    const std::int64_t row = std::int64_t{blockIdx.x} * params_.tokens_per_block + at;
    return params_.sums[row * blockDim.x + channel];
  }

  template <class Visit>
  ATTNKIT_DEVICE void for_each_token_by_warps(Visit visit, Range tokens) const {
    __syncthreads();
    for (int at = tokens.begin + threadIdx.x / kWarpSize; at < tokens.end;
         at += blockDim.x / kWarpSize) {
      visit(at);
    }
    __syncthreads();
  }

  template <class Visit>
  ATTNKIT_DEVICE void for_each_token_by_warps(Visit visit) const {
    for_each_token_by_warps(visit, {0, span_.tokens.size()});
  }

  /// The second sweep is the last to read dv, and completes it.
  ATTNKIT_DEVICE void fetch(int at, bool reverse) const {
    const UpdateRule& rule = plan_.rule;
    const Sequence& sequence = span_.sequence;
    const int token = span_.tokens.begin + at, lane = lane_index(), column = column_ + lane;
    const auto read = [&](const TokenValues& array) {
      return column < plan_.v_dim ? array.read(sequence, token, head_, column) : 0.0F;
    };
    const float beta = rule.strength(rule.beta.fetch(sequence, token, head_));
    const float share = UpdateRule::stored_share(beta);
    const float d_out = read(params_.d_out) * rule.scale, residual = read(params_.residuals);
    const float stored = rule.is_delta() ? read(plan_.dv) : 0.0F;
    const float dv = share == beta ? stored : stored * beta;
    const float own = sum_over<kWarpSize>(d_out * residual) * beta;
    const float d_beta = sum_over<kWarpSize>(stored * residual) / share;

    Shared::Token& to = shared_.batch[at % kBatch];
    to.d_out[lane] = d_out, to.written[lane] = beta * residual, to.dv[lane] = dv;
    if (reverse && share != beta && column < plan_.v_dim) {
      plan_.dv.write(dv, sequence, token, head_, column);
    }
    if (lane != 0) return;
    to.q_norm = plan_.inverse_norm(span_, token, 0),
    to.k_norm = plan_.inverse_norm(span_, token, 1);
    to.own = own;
    if (reverse) shared_.d_beta[at] = d_beta + (column_ > 0 ? shared_.d_beta[at] : 0.0F);
  }

  template <class Take>
  ATTNKIT_DEVICE void sweep(bool reverse, Take take) const {
    const int length = span_.tokens.size(), batches = ceil_div(length, kBatch);
    const int channel = threadIdx.x, key_head = plan_.key_head(span_);
    for (int rank = 0; rank < batches; ++rank) {
      const int first = (reverse ? batches - 1 - rank : rank) * kBatch;
      const int end = min(first + kBatch, length);
      for_each_token_by_warps([&](int at) { fetch(at, reverse); }, {first, end});
      if (channel >= plan_.dim) continue;
      for (int i = first; i < end; ++i) {
        const int at = reverse ? first + end - 1 - i : i, token = span_.tokens.begin + at;
        const Shared::Token& shared = shared_.batch[at % kBatch];
        Sums own = sums(at, channel);
        const Fetched q = params_.q.fetch(span_.sequence, token, key_head, channel),
                      k = params_.k.fetch(span_.sequence, token, key_head, channel);
        const float log_decay = plan_.rule.log_decay(span_.sequence, token, head_, channel);
        take(shared,
             Channel{params_.q.value(q) * shared.q_norm, params_.k.value(k) * shared.k_norm,
                     Retention::of(log_decay)},
             own, at == length - 1);
        sums(at, channel) = own;
      }
    }
  }

  ATTNKIT_DEVICE float snapshot(const Snapshots& from, bool reverse, int column) const {
    const int index = from.entering(span_.sequence, span_.tokens, reverse);
    if (index < 0 || column_ + column >= plan_.v_dim || threadIdx.x >= plan_.dim) return 0.0F;
    return from.column<float>(index, head_, column_ + column)[threadIdx.x];
  }

  /// Returns what the tokens after the span add to the gradient of its last gate. Only terms that
  /// pass a gate enter these sums, so that small gradients are not lost among large ones.
  ATTNKIT_DEVICE float sweep_both_ways() const {
    float row[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) row[i] = snapshot(plan_.states, false, i);
    sweep(false, [&](const Shared::Token& token, Channel own, Sums& sums, bool is_last) {
      float by_q = 0.0F, by_k = 0.0F;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        row[i] = own.kept.update(own.kept.unless_cleared(row[i]), 0.0F);
        by_q = fmaf(row[i], token.d_out[i], by_q), by_k = fmaf(row[i], token.dv[i], by_k);
        if (!is_last) row[i] = fmaf(own.k, token.written[i], row[i]);
      }
      sums.dq += by_q + own.k * token.own;
      sums.dk += own.q * token.own - by_k;
      sums.d_gate += own.q * by_q - own.k * by_k;
    });

    float beyond = 0.0F;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const float gradient = snapshot(plan_.d_states, true, i);
      beyond = fmaf(row[i], gradient, beyond);
      row[i] = gradient;
    }
    sweep(true, [&](const Shared::Token& token, Channel own, Sums& sums, bool is_last) {
      float as_key = 0.0F;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        as_key = fmaf(row[i], token.written[i], as_key);
        row[i] += own.q * token.d_out[i] - own.k * token.dv[i];
        row[i] = own.kept.update(own.kept.unless_cleared(row[i]), 0.0F);
      }
      sums.dk += as_key;
      if (!is_last) sums.d_gate -= own.k * as_key;
    });
    return beyond;
  }

  ATTNKIT_DEVICE void write_head(int at) const {
    const int token = span_.tokens.begin + at;
    const auto write_gate = [&](float gradient, int channel) {
      plan_.write_gate_gradient(gradient,
                                plan_.rule.log_decay(span_.sequence, token, head_, channel),
                                span_.sequence, token, head_, channel);
    };
    float sum = 0.0F;
    for (int channel = lane_index(); channel < plan_.dim; channel += kWarpSize) {
      sum += sums(at, channel).d_gate;
      if (plan_.rule.gates_channels) write_gate(sums(at, channel).d_gate, channel);
    }
    sum = sum_over<kWarpSize>(sum);
    if (lane_index() != 0) return;
    if (!plan_.rule.gates_channels) write_gate(sum, 0);
    plan_.d_beta.write(shared_.d_beta[at], span_.sequence, token, head_);
  }

  /// Takes a gradient back through the normalisation of `input`.
  ATTNKIT_DEVICE void write_row(const TokenValues& to, const TokenValues& input,
                                float Sums::*gradient, int at, int side) const {
    const int token = span_.tokens.begin + at;
    const float norm = plan_.inverse_norm(span_, token, side);
    const auto unit = [&](int channel) {
      if (!plan_.rule.normalizes) return 0.0F;
      return input.read(span_.sequence, token, plan_.key_head(span_), channel) * norm;
    };
    float along = 0.0F;
    for (int channel = lane_index(); channel < plan_.dim; channel += kWarpSize) {
      along = fmaf(unit(channel), sums(at, channel).*gradient, along);
    }
    along = plan_.rule.normalizes ? sum_over<kWarpSize>(along) : 0.0F;
    for (int channel = lane_index(); channel < plan_.dim; channel += kWarpSize) {
      to.write(norm * (sums(at, channel).*gradient - along * unit(channel)), span_.sequence, token,
               span_.head, channel);
    }
  }

  const GradientParams& params_;
  const GradientPlan& plan_;
  const Piece& span_;
  Shared& shared_;
  int head_ = 0, column_ = 0;
};

__global__ void __launch_bounds__(kMaxGpuDim)
    gradients_kernel(const __grid_constant__ GradientParams params) {
  __shared__ Shared shared;
  for (int number = blockIdx.x; number < params.plan.spans.count(); number += gridDim.x) {
    const Piece span = params.plan.spans[number];
    if (span.exists && span.tokens.size() > 0) SpanGradients(params, span, shared).run();
  }
}

}  // namespace

void gradients_by_recurrence(const GradientArrays& arrays, const GradientPlan& plan, Queue& queue) {
  constexpr int kThreadsPerMultiprocessor = 512;
  const int threads = round_up(plan.dim, kWarpSize);
  const int tokens = min_of(plan.spans.sequences.extent.q_len, kRecurrenceSpan);
  // The sums of all blocks take no more memory than q and k.
  const std::int64_t affordable = 2 * arrays.q.elements() * size_of(arrays.q.dtype) /
                                  (std::int64_t{tokens} * threads * std::int64_t{sizeof(Sums)});
  const std::int64_t blocks = clamp_to<std::int64_t>(
      affordable, 1, ceil_div(kThreadsPerMultiprocessor, threads) * queue.info().multiprocessors);
  queue.launch(gradients_kernel, {blocks, threads},
               GradientParams{plan, TokenValues::of(arrays.q), TokenValues::of(arrays.k),
                              TokenValues::of(arrays.d_out), TokenValues::of(arrays.residuals),
                              TokenValues::of(arrays.dq), TokenValues::of(arrays.dk),
                              queue.scratch<Sums>(blocks * tokens * threads), tokens});
}

}  // namespace attnkit::gpu::linear
