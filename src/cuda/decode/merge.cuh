// The split-KV merge, which joins the parts of a unit that was cut.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/softmax/partial.cuh"

namespace attnkit::gpu {

/// Writes the first `count` elements of a run, or all of it.
template <class Element>
ATTNKIT_DEVICE void store_within(const Run& run, Element* to, int count) {
  if (count >= Run::kLength && reinterpret_cast<std::uintptr_t>(to) % 16 == 0) return run.store(to);
#pragma unroll
  for (int i = 0; i < Run::kLength; ++i) {
    if (i < count) to[i] = static_cast<Element>(run.values[i]);
  }
}

/// Each group of `lanes` neighbours shares the parts of one run.
template <int kBatch>
ATTNKIT_DEVICE PartialRun merge_run(const PartialResults& partials, const UnitParts& parts, int row,
                                    int column, int lanes) {
  PartialRun merged;
#pragma unroll 1
  for (int first = lane_index() & (lanes - 1); first < parts.count; first += kBatch * lanes) {
    Run outs[kBatch];
    LseTerms<float> lses[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int part = first + i * lanes;
      const std::int64_t at =
          parts.slot(min(part, parts.count - 1)) * std::int64_t{partials.rows} + row;
      outs[i] = Run::load(partials.out + at * partials.width + column);
      lses[i] = partials.lse[at];
      if (part >= parts.count) lses[i].rest = -kInfinity;
    }
    merged.absorb(PartialRun::of(outs, lses));
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    merged.absorb(merged.of_lane(lane_index() ^ distance));
  }
  return merged;
}

/// Whether this is the last of `count` arrivals, which sets the counter back to 0. It then sees all
/// that the others, and the threads that met them at a barrier, wrote before.
ATTNKIT_DEVICE bool arrives_last(int* counter, int count) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return before == count - 1;
}

/// A unit's output is numbered in runs, row by row.
ATTNKIT_DEVICE int runs_of(const DecodeParams& params, const Unit& unit) {
  return min(params.partials.rows, params.rows_from(unit)) * params.partials.runs_per_row;
}

/// Some whole warps merge some `runs` of a unit. A lane reads `kBatch` parts at once, as the time
/// goes into waiting for memory. They call `await_parts()` as late as they can.
template <class Element, int kBatch, class AwaitParts>
ATTNKIT_DEVICE void merge_runs(const DecodeParams& params, const UnitParts& parts, Range runs,
                               int thread, int threads, AwaitParts await_parts) {
  const PartialResults& partials = params.partials;
  const Sequence& sequence = parts.unit.sequence;
  const int lane_bits = min(32 - __clz((parts.count - 1) / kBatch), 5), lanes = 1 << lane_bits;

#pragma unroll 1
  for (int first = runs.begin; first < runs.end; first += threads >> lane_bits) {
    const int own = first + (thread >> lane_bits), run = min(own, runs.end - 1);
    const int row = run / partials.runs_per_row;
    const int column = run % partials.runs_per_row * Run::kLength;
    const auto [token, head] = params.query_of(parts.unit, row);
    Element* out = params.out.at<Element>(sequence, Axis::kQueries, token, head) + column;
    const float sink = params.sinks.data != nullptr ? params.sinks[head] : -kInfinity;

    await_parts();
    PartialRun merged = merge_run<kBatch>(partials, parts, row, column, lanes);
    if (own >= runs.end || (lane_index() & (lanes - 1)) != 0) continue;
    const float max_logit = max_logit_of(merged.max, merged.sum);
    merged.absorb(PartialRun::of(Run{}, sink));
    store_within(merged.out(), out, params.out.columns - column);
    if (column == 0) params.results.store({merged.lse(), max_logit}, sequence, token, head);
  }
}

}  // namespace attnkit::gpu
