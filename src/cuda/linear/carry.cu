// Passes the state from piece to piece. Each of its elements goes its own way.
#include "cuda/linear/decay/decay.cuh"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu::linear {
namespace {

/// So many summaries are read before any is used, as the time goes into waiting for them.
constexpr int kBatch = 8;

__global__ void carry_kernel(const __grid_constant__ ScanPlan plan, States first, int dim,
                             int v_dim) {
  const Pieces& pieces = plan.pieces;
  const int elements = dim * v_dim;
  for_each_item(
      std::int64_t{pieces.sequences.count} * pieces.heads * elements, [&](std::int64_t item) {
        const auto element = static_cast<int>(item % elements),
                   line = static_cast<int>(item / elements);
        const int row = element / v_dim, column = element % v_dim, head = line % pieces.heads;
        const Sequence sequence = pieces.sequences[line / pieces.heads];
        const int count = ceil_div(max(sequence.q_len, 1), pieces.slots.tile_rows);
        const auto slot_of = [&](int rank) {
          return pieces.slots.first_of(sequence) + (plan.reverse ? count - 1 - rank : rank);
        };

        float state = first.read(sequence.index, head, row, column);
        for (int base = 0; base < count; base += kBatch) {
          float terms[kBatch] = {}, log_decays[kBatch] = {};
#pragma unroll
          for (int at = 0; at < kBatch; ++at) {
            if (base + at + 1 >= count) continue;
            terms[at] = *plan.leaving.at(slot_of(base + at), head, row, column);
            log_decays[at] = plan.summary_decays[slot_of(base + at) * pieces.heads + head];
          }
#pragma unroll
          for (int at = 0; at < kBatch; ++at) {
            if (base + at < count) *plan.leaving.at(slot_of(base + at), head, row, column) = state;
            const Retention kept = Retention::of(log_decays[at]);
            state = kept.clears() ? terms[at] : kept.update(state, terms[at]);
          }
        }
      });
}

}  // namespace

void carry_states(const ScanPlan& plan, const States& first, int dim, int v_dim, Queue& queue) {
  const Pieces& pieces = plan.pieces;
  queue.launch(carry_kernel,
               queue.grid_for(std::int64_t{pieces.sequences.count} * pieces.heads * dim * v_dim),
               plan, first, dim, v_dim);
}

}  // namespace attnkit::gpu::linear
