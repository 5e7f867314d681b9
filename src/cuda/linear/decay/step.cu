// One token for each sequence. A block reads and writes one head's state once, and nothing else
// is large. A state with more columns than a block has threads is cut into slabs.
#include <bit>

#include "core/sequences.h"
#include "cuda/linear/decay/decay.cuh"
#include "cuda/ops/arrays.h"
#include "cuda/ops/claims.cuh"
#include "cuda/runtime/element_types.cuh"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu::linear {
namespace {

constexpr int kThreads = 512, kBlocks = 2;
/// A thread reads so many rows before it uses any, which keeps 64 KB on their way to a
/// multiprocessor.
constexpr int kBatch = 4;

/// Which state of the pool each batch entry updates.
struct Slots {
  TokenOffsets of;
  int batch;
  std::int64_t count;
  Claims claims;  ///< only for more entries than a block has threads

  ATTNKIT_DEVICE bool has(std::int64_t slot) const { return slot >= 0 && slot < count; }

  /// True in some thread of the block if another entry names the same slot.
  ATTNKIT_DEVICE bool is_contested(std::int64_t slot, int entry) const {
    const Claims::Id own = entry;
    const Claims::Id other = claims.exist() ? claims.rival(slot, own, entry) : threadIdx.x;
    return other < static_cast<Claims::Id>(batch) && other != own && of[other] == slot;
  }
};

__global__ void claim_kernel(const Slots slots) {
  for_each_item(slots.batch, [&](int entry) {
    if (const std::int64_t slot = slots.of[entry]; slots.has(slot)) {
      slots.claims.claim(slot, entry, entry);
    }
  });
}

struct StepParams {
  Rows q, k, v, out;
  Gates gates;
  States states;
  Slots slots;
  int heads, dim, v_dim;
  int threads_per_row;  ///< a power of two
  float scale;
};

template <int kWidth>
struct alignas(4 * kWidth) Columns {
  float of[kWidth];
};

/// A thread has `kWidth` neighbouring columns.
template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocks)
    step_kernel(const __grid_constant__ StepParams params) {
  __shared__ float q[kMaxGpuDim], k[kMaxGpuDim], v[kThreads];
  __shared__ Columns<kWidth> outs[kThreads];
  const Sequence sequence{static_cast<int>(blockIdx.x / params.heads), 0, 1};
  const int head = blockIdx.x % params.heads, thread = threadIdx.x;
  const auto row_of = [&](const Rows& array) {
    return array.at<Element>(sequence, Axis::kQueries, 0, head);
  };

  const std::int64_t slot = params.slots.of[sequence.index];
  const float log_decay = params.gates.log_decay(sequence, head, 0);
  const auto read = [&](const Rows& array, int at) {
    return static_cast<float>(row_of(array)[at]);
  };
  const auto write = [&](float out) { row_of(params.out)[thread] = static_cast<Element>(out); };
  const float value = thread < params.v_dim ? read(params.v, thread) : 0.0F;
  for (int at = thread; at < params.dim; at += kThreads) {
    q[at] = read(params.q, at), k[at] = read(params.k, at);
  }
  v[thread] = value;
  if (__syncthreads_or(!params.slots.has(slot) ||
                       params.slots.is_contested(slot, sequence.index))) {
    if (thread < params.v_dim) write(slot == -1 ? 0.0F : NAN);
    return;
  }

  const Retention retention = Retention::of(log_decay);
  const int row_step = kThreads / params.threads_per_row;
  const int column = thread % params.threads_per_row * kWidth;
  const int rows = column < params.v_dim ? params.dim : 0;
  const int rows_kept = retention.clears() ? 0 : rows;
  const auto at = [&](int row) {
    return reinterpret_cast<Columns<kWidth>*>(params.states.at(slot, head, row, column));
  };
  Columns<kWidth> out{};
  for (int first = thread / params.threads_per_row; first < rows; first += kBatch * row_step) {
    Columns<kWidth> state[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * row_step < rows_kept) state[i] = *at(first + i * row_step);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * row_step;
      if (row >= rows) break;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        state[i].of[j] = retention.update(state[i].of[j], k[row] * v[column + j]);
        out.of[j] = fmaf(q[row], state[i].of[j], out.of[j]);
      }
      *at(row) = state[i];
    }
  }

  outs[thread] = out;
  __syncthreads();
  if (thread >= params.v_dim) return;
  float sum = 0.0F;
  for (int part = thread / kWidth; part < kThreads; part += params.threads_per_row) {
    sum += outs[part].of[thread % kWidth];
  }
  write(sum * params.scale);
}

TensorView from_column(TensorView array, int first) {
  array.data = static_cast<char*>(array.data) + first * array.strides[3] * size_of(array.dtype);
  array.shape[3] -= first;
  return array;
}

Slots slots_of(const LinearStepProblem& problem, Queue& queue) {
  const TensorView& given = problem.slots;
  Slots slots{.of = {given.data, given.dtype, given.strides[0]},
              .batch = problem.attention.batch(),
              .count = problem.state->shape[0],
              .claims = {}};
  if (slots.batch > kThreads) {
    slots.claims = Claims::of(slots.count, slots.batch, queue);
    queue.launch(claim_kernel, queue.grid_for(slots.batch), slots);
  }
  return slots;
}

}  // namespace

void step(const LinearStepProblem& problem, const TensorView& out, Queue& queue) {
  const AttentionProblem& of = problem.attention;
  const TensorView& states = *problem.state;
  const bool in_quads = has_aligned_rows(states) && of.v_dim() % 4 == 0;
  // All memory is in hand before a state changes.
  const TensorView written = writable(out, queue);
  const TensorView q = readable(of.q, queue), k = readable(of.k, queue), v = readable(of.v, queue);
  const Slots slots = slots_of(problem, queue);
  for (int first = 0; first < of.v_dim(); first += kThreads) {
    const int columns = min_of(of.v_dim() - first, kThreads);
    const StepParams params{
        .q = Rows::of(q),
        .k = Rows::of(k),
        .v = Rows::of(from_column(v, first)),
        .out = Rows::of(from_column(written, first)),
        .gates = Gates::of(problem),
        .states = States::of(from_column(states, first)),
        .slots = slots,
        .heads = of.heads(),
        .dim = of.qk_dim(),
        .v_dim = columns,
        .threads_per_row = static_cast<int>(std::bit_ceil<unsigned>(columns / (in_quads ? 4 : 1))),
        .scale = static_cast<float>(of.scale)};
    with_element(of.q.dtype, [&]<class Element>(Element) {
      queue.launch(in_quads ? step_kernel<Element, 4> : step_kernel<Element, 1>,
                   {std::int64_t{of.batch()} * of.heads(), kThreads}, params);
    });
  }
  deliver(out, written, queue);
}

}  // namespace attnkit::gpu::linear
