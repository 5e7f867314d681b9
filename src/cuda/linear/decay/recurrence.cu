// The scan as it is defined, token by token in fp32. A block keeps 32 columns of a state in its
// registers: a lane has one column, and the warps take its rows four at a time in turn.
#include "cuda/linear/decay/decay.cuh"
#include "cuda/runtime/element_types.cuh"

namespace attnkit::gpu::linear {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
/// Up to this dim, a variant with fewer registers runs.
constexpr int kUsualDim = 256;
/// Each warp fetches one token of a batch, and later adds up that token's output.
constexpr int kBatch = kWarps;

struct RecurrenceParams {
  ScanPlan plan;
  Rows q, k, v, out;
  int dim, v_dim;
};

template <int kMaxDim>
struct Batch {
  alignas(16) float q[kBatch][kMaxDim], k[kBatch][kMaxDim];
  float v[kBatch][kWarpSize];
  float outs[kBatch][kWarps][kWarpSize];
  float2 retentions[kBatch];
};

template <class Element, int kMaxDim>
__global__ void __launch_bounds__(kThreads)
    recurrence_kernel(const __grid_constant__ RecurrenceParams params) {
  constexpr int kQuads = kMaxDim / 4 / kWarps;
  __shared__ Batch<kMaxDim> batch;
  const ScanPlan& plan = params.plan;
  const int slabs = ceil_div(params.v_dim, kWarpSize);
  const Piece piece = plan.pieces[blockIdx.x / slabs];
  if (!plan.runs(piece)) return;
  const int lane = lane_index(), warp = threadIdx.x / kWarpSize;
  const int column = blockIdx.x % slabs * kWarpSize + lane;
  const auto row_of = [&](const Rows& array, int token) {
    return array.at<Element>(piece.sequence, Axis::kQueries, token, piece.head);
  };

  float state[kQuads][4] = {};
  const auto for_each_element = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) {
      const int row = (i / 4 * kWarps + warp) * 4 + i % 4;
      if (row < params.dim && column < params.v_dim) visit(state[i / 4][i % 4], row);
    }
  };
  for_each_element([&](float& value, int row) {
    value = plan.entering.read(piece.slot, piece.head, row, column);
  });

  for (int done = 0; done < piece.tokens.size(); done += kBatch) {
    const int count = min(kBatch, piece.tokens.size() - done);
    const int token =
        plan.reverse ? piece.tokens.end - 1 - done - warp : piece.tokens.begin + done + warp;
    if (warp < count) {
      const Element *q = row_of(params.q, token), *k = row_of(params.k, token);
#pragma unroll
      for (int at = lane; at < kMaxDim; at += kWarpSize) {
        batch.q[warp][at] = at < params.dim ? static_cast<float>(q[at]) : 0.0F;
        batch.k[warp][at] = at < params.dim ? static_cast<float>(k[at]) : 0.0F;
      }
      batch.v[warp][lane] =
          column < params.v_dim
              ? static_cast<float>(row_of(params.v, token)[column]) * plan.write_scale
              : 0.0F;
      // In reverse, a token's decay waits for the next token's turn.
      const bool decays = !plan.reverse || done + warp > 0;
      const Retention kept = Retention::of(
          decays ? plan.gates.log_decay(piece.sequence, piece.head, token + plan.reverse) : 0.0F);
      if (lane == 0) batch.retentions[warp] = {kept.high, kept.low};
    }
    __syncthreads();

    for (int at = 0; at < count; ++at) {
      const Retention retention{batch.retentions[at].x, batch.retentions[at].y};
      if (retention.clears()) {
#pragma unroll
        for (float(&quad)[4] : state) quad[0] = quad[1] = quad[2] = quad[3] = 0.0F;
      }
      const float v = batch.v[at][lane];
      float out = 0.0F;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const int row = (quad * kWarps + warp) * 4;
        if (row >= params.dim) break;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          state[quad][i] = retention.update(state[quad][i], batch.k[at][row + i] * v);
          out = fmaf(batch.q[at][row + i], state[quad][i], out);
        }
      }
      batch.outs[at][warp][lane] = out;
    }
    __syncthreads();

    if (warp < count && column < params.v_dim && !plan.summarises()) {
      float out = 0.0F;
#pragma unroll
      for (int part = 0; part < kWarps; ++part) out += batch.outs[warp][part][lane];
      row_of(params.out, token)[column] = static_cast<Element>(out * plan.read_scale);
    }
  }

  const int index = plan.leaves_at(piece);
  if (index < 0) return;
  const Retention last = Retention::of(
      plan.reverse ? plan.gates.log_decay(piece.sequence, piece.head, piece.tokens.begin) : 0.0F);
  for_each_element([&](float value, int row) {
    *plan.leaving.at(index, piece.head, row, column) =
        last.clears() ? 0.0F : last.update(value, 0.0F);
  });
  if (plan.summarises() && column < kWarpSize && warp == 0) {
    double sum = 0.0;
    for (int token = piece.tokens.begin + lane; token < piece.tokens.end; token += kWarpSize) {
      sum += plan.gates.log_decay(piece.sequence, piece.head, token);
    }
    plan.summary_decays[blockIdx.x / slabs] = sum_over<kWarpSize>(static_cast<float>(sum));
  }
}

}  // namespace

void scan_by_recurrence(const Scan& scan, const ScanPlan& plan, Queue& queue) {
  const RecurrenceParams params{plan,
                                Rows::of(scan.q),
                                Rows::of(scan.k),
                                Rows::of(scan.v),
                                Rows::of(scan.out),
                                static_cast<int>(scan.k.shape[3]),
                                static_cast<int>(scan.v.shape[3])};
  with_element(scan.q.dtype, [&]<class Element>(Element) {
    queue.launch(params.dim <= kUsualDim ? recurrence_kernel<Element, kUsualDim>
                                         : recurrence_kernel<Element, kMaxGpuDim>,
                 {plan.pieces.count() * ceil_div(params.v_dim, kWarpSize), kThreads}, params);
  });
}

}  // namespace attnkit::gpu::linear
