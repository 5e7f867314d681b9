#include "cuda/sm90/kernels.h"
#include "cuda/sm90/tuning.h"

namespace attnkit::gpu::sm90 {
namespace {

TensorMap map_of(const TensorView& array, const SequenceTable& sequences = {}) {
  return make_tensor_map(array, sequences.packed != nullptr, linear::kChunkTokens);
}

template <class Launch>
void with_tiles(const TensorView& k, Launch launch) {
  with_constant<DType::kFloat16, DType::kBFloat16>(k.dtype, [&](auto dtype) {
    with_constant<64, kWidestScanDim>(round_up(static_cast<int>(k.shape[3]), 64),
                                      [&](auto dim) { launch(dtype, dim); });
  });
}

/// A second leg costs about as much as a chunk. Scans that all fit the GPU need one only if they
/// would not fit beside a collective's kernel.
bool pays_to_relay(std::int64_t scans, int chunks, int multiprocessors) {
  if (scans > multiprocessors) return chunks >= 16;
  return scans > multiprocessors * 3 / 4 && chunks >= 128;
}

/// Of scans that run side by side, the last evens out the end for all.
Relay relay_for(const linear::ScanPlan& plan, Queue& queue) {
  const SequenceTable& sequences = plan.pieces.sequences;
  const int multiprocessors = queue.info().multiprocessors, cluster = scan_cluster(plan);
  Relay relay{.runs = round_up(plan.blocks(), cluster)};
  const bool are_even = sequences.packed == nullptr || sequences.count == 1;
  const int chunks =
      min_of(plan.pieces.cuts.spacing, sequences.extent.q_len) / linear::kChunkTokens;
  const bool pays = pays_to_relay(plan.blocks() * plan.side_by_side, chunks, multiprocessors);
  if (!pays || !are_even || plan.place + 1 < plan.side_by_side) return relay;
  relay.cut_runs = static_cast<int>(
      min_of<std::int64_t>(relay.runs, multiprocessors - multiprocessors % cluster));
  relay.flags = queue.counters(relay.cut_runs);
  relay.baton_size = plan.block_columns * round_up(plan.dim, 64);
  relay.batons = queue.scratch<float>(std::int64_t{relay.cut_runs} * relay.baton_size);
  return relay;
}

void scan_in_chunks(const linear::Scan& scan, const linear::ScanPlan& plan, Queue& queue) {
  const SequenceTable& sequences = plan.pieces.sequences;
  const bool channels = plan.rule.gates_channels;
  const ScanParams params{.q = map_of(scan.q, sequences),
                          .k = map_of(scan.k, sequences),
                          .v = map_of(scan.v, sequences),
                          .out = map_of(scan.out, sequences),
                          .gates = channels ? map_of(*scan.log_gate, sequences) : TensorMap{},
                          .plan = plan,
                          .relay = relay_for(plan, queue)};
  with_tiles(scan.k, [&](auto dtype, auto dim) {
    (channels ? launch_scan<dtype(), dim(), true> : launch_scan<dtype(), dim(), false>)(params,
                                                                                        queue);
  });
}

void gradients_of_spans(const linear::GradientArrays& arrays, const linear::GradientPlan& plan,
                        Queue& queue) {
  const SequenceTable& sequences = plan.spans.sequences;
  const bool channels = plan.rule.gates_channels;
  const SpanParams params{.q = map_of(arrays.q, sequences),
                          .k = map_of(arrays.k, sequences),
                          .d_out = map_of(arrays.d_out, sequences),
                          .residuals = map_of(arrays.residuals, sequences),
                          .dv = map_of(arrays.dv, sequences),
                          .states = map_of(arrays.states),
                          .d_states = map_of(arrays.d_states),
                          .dq = map_of(arrays.dq, sequences),
                          .dk = map_of(arrays.dk, sequences),
                          .gates = channels ? map_of(*arrays.log_gate, sequences) : TensorMap{},
                          .d_gates = channels && arrays.d_log_gate
                                         ? map_of(*arrays.d_log_gate, sequences)
                                         : TensorMap{},
                          .plan = plan,
                          .next_span = queue.counters(1)};
  with_tiles(arrays.k, [&](auto dtype, auto dim) {
    (channels ? launch_channel_gradients<dtype()> : launch_head_gradients<dtype(), dim()>)(params,
                                                                                           queue);
  });
}

}  // namespace

linear::Scanner linear_scanner(const LinearProblem& problem) {
  return {.scan = scan_in_chunks,
          .gradients = gradients_of_spans,
          .blocks_per_multiprocessor = 1,
          .columns_per_block = kScanColumns,
          .widest_dim = kWidestScanDim,
          .span = gradient_span(problem.gates_channels()),
          .sums_heads = !problem.gates_channels(),
          .is_tiled = true,
          .scans_side_by_side = true};
}

}  // namespace attnkit::gpu::sm90
